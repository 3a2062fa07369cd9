//! Square roots. `sqrtf` branches on each operand, so a thread's roots would wait for one another.

use qfuse_plan::ValueId;

use super::Emitter;

impl Emitter<'_> {
    /// All the roots that a thread holds of a value, behind one test of their operands.
    pub(super) fn roots(&mut self, id: ValueId) {
        let (axes, x) = (self.kernel[id].axes, self.value(self.kernel[id].expr.operands()[0]));
        let (each, at) = (self.each(axes), self.subscript(axes, |axis| format!("i{axis}")));
        self.declare(id);
        self.out.open("");
        self.out.line("unsigned furthest = 0;  // From the bits of 2^-101, up or round.");
        self.out
            .line(format!("{each}furthest = max(furthest, __float_as_uint({x}) - 0x0d000000u);"));
        self.out.open("if (furthest < 0x72800000u) ");
        self.out.line(format!("{each}{id}[{at}] = ordinary_root({x});"));
        self.out.otherwise();
        self.out.line(format!("__align__(16) float slots[{}];", self.count(axes)));
        self.out.line(format!("{each}slots[{at}] = {x};"));
        self.out.line(format!("take_roots(slots, {});", self.count(axes)));
        self.out.line(format!("{each}{id}[{at}] = slots[{at}];"));
        (0..2).for_each(|_| self.out.close());
    }
}
