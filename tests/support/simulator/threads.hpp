// What a kernel needs from the simulated driver.
struct Position { unsigned x, y, z; };
extern Position threadIdx, blockIdx, gridDim;
extern "C" const char* failed_check;

// The running kernel's shared memory.
extern char *shared_start, *shared_end;

void __syncthreads();
void arrive_at_cluster();
void wait_for_cluster();
// The same place in the shared memory of another block of the cluster.
const void* in_block(const void* place, unsigned rank);
// Offers some bits to the warp, and returns those that thread `other` offers.
unsigned long long exchange(unsigned active, unsigned long long bits, unsigned other);
