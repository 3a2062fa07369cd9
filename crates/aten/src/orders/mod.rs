//! The orders in which eager adds floats. Each is checked against the running eager before it is used.

pub mod cpu;
pub mod cuda;
pub mod rules;
mod totals;
mod walk;

pub use totals::Totals;
pub use walk::Walk;

pub fn div_up(count: i64, by: i64) -> i64 {
    (count + by - 1) / by
}

/// The least power of two that isn't less.
pub fn power_of_two_from(count: i64) -> i64 {
    (count as u64).next_power_of_two() as i64
}
