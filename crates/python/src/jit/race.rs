//! Finds out whether a trace's replay is slower than eager, by timing a few calls of each.
//!
//! Eager is tried only if the replay takes longer than the least that eager could.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use pyo3::PyResult;

/// The calls that warm the replay up, and the number that are timed on each side.
const WARM_UP: u64 = 24;
const TIMED: u64 = 8;
/// Eager must take less than this share of the replay's time, so that noise decides nothing.
const MARGIN: f64 = 0.9;
/// An eager call this long isn't slow for being the first, so one is enough if it loses clearly.
const LONG: Duration = Duration::from_millis(1);
/// Eager seldom gets within this factor of its least time. A replay that does is compared with it
/// only after this many more calls, which a short job never makes.
const NEAR: u32 = 4;
const PATIENCE: u64 = 256;

/// How the next call runs.
#[derive(Clone, Copy, PartialEq)]
pub enum Turn {
    Replay,
    TimedReplay,
    TimedEager,
    /// Eagerly, for good.
    Lost,
}

/// Times are the least that were seen, in nanoseconds.
pub struct Race {
    floor: Duration,
    calls: AtomicU64,
    waited: AtomicU64,
    replay: AtomicU64,
    eager: AtomicU64,
}

impl Race {
    pub fn new(floor: Duration) -> Race {
        Race {
            floor,
            calls: 0.into(),
            waited: 0.into(),
            replay: u64::MAX.into(),
            eager: u64::MAX.into(),
        }
    }

    /// A call that `explain` observes isn't timed, and one under a checkpoint is always replayed.
    pub fn turn(
        &self,
        is_observed: bool,
        is_checkpointed: impl FnOnce() -> PyResult<bool>,
    ) -> PyResult<Turn> {
        let calls = self.calls.load(Relaxed);
        let [replay, eager] =
            [&self.replay, &self.eager].map(|n| Duration::from_nanos(n.load(Relaxed)));
        let is_clear = calls > WARM_UP + TIMED && eager > LONG.max(2 * replay);
        let turn = match calls.checked_sub(WARM_UP).map(|timed| timed / TIMED) {
            None => Turn::Replay,
            Some(0) => Turn::TimedReplay,
            _ if replay <= self.floor || is_clear => Turn::Replay,
            Some(1)
                if replay / NEAR <= self.floor && self.waited.fetch_add(1, Relaxed) < PATIENCE =>
            {
                Turn::Replay
            }
            Some(1) => Turn::TimedEager,
            _ if eager < replay.mul_f64(MARGIN) => Turn::Lost,
            _ => Turn::Replay,
        };
        let is_exempt =
            turn != Turn::Replay && ((is_observed && turn != Turn::Lost) || is_checkpointed()?);
        Ok(if is_exempt { Turn::Replay } else { turn })
    }

    /// Counts a replay in a call that began at `start`.
    pub fn replayed(&self, turn: Turn, start: Instant) {
        if turn == Turn::TimedReplay {
            self.note(&self.replay, start);
        } else if self.calls.load(Relaxed) < WARM_UP {
            self.calls.fetch_add(1, Relaxed);
        }
    }

    pub fn time_eager<T>(&self, call: impl FnOnce() -> PyResult<T>) -> PyResult<T> {
        let start = Instant::now();
        call().inspect(|_| self.note(&self.eager, start))
    }

    fn note(&self, least: &AtomicU64, start: Instant) {
        least.fetch_min(start.elapsed().as_nanos() as u64, Relaxed);
        self.calls.fetch_add(1, Relaxed);
    }
}
