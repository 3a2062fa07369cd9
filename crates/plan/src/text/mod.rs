//! The text form of plans and kernels: one statement a line, with `#` starting a comment line.
//!
//! ```text
//! tmp0: 8 bytes
//! kernel extents=[64] tile=[a0] pieces=[32] backwards
//!   v0: i32[a0] = in0[4*a0]
//!   v1: i32[] = 9
//!   v2: i32[a0] = minu v0 v1
//!   v3: f32[a0] = row v2 of 10 at in1[0], 4 apart
//!   v4: f32[] = reduce maximum v3 over [a0]
//!   v5: i32[a0] = index 1*a0
//!   v6: bool[a0] = le v0 v5
//!   tmp0[4*a0] = v4 for each piece
//!   check 0: v6
//! ```
//!
//! The text holds all that decides what a kernel computes. It leaves out origins and switches, and
//! parsing works out each value's facts again from its operands.

mod parse;
mod print;
