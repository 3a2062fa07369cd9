// What a kernel needs from the simulated driver.
struct Position { unsigned x, y, z; };
extern Position threadIdx, blockIdx, gridDim;
extern "C" const char* failed_check;

void __syncthreads();
// Offers some bits to the warp, and returns those that thread `other` offers.
unsigned long long exchange(unsigned active, unsigned long long bits, unsigned other);
