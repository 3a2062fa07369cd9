//! Takes a run's share of a GPU's random numbers from its generators, as eager's ops would.

use pyo3::intern;
use pyo3::prelude::*;
use qfuse_aten::Draws;

use crate::tensors::{Few, address};

/// A generator's seed and offset: as numbers, or as tensors that a CUDA graph fills in each replay.
enum State<'py> {
    Known([u64; 2]),
    Captured([Bound<'py, PyAny>; 2]),
}

/// The states from which a run draws.
#[derive(Default)]
pub struct Reserved<'py>(Few<(Bound<'py, PyAny>, State<'py>)>);

impl<'py> Reserved<'py> {
    /// Moves a generator on by what is drawn from it. No other Python thread runs in between.
    pub fn take(
        &mut self,
        generator: &Bound<'py, PyAny>,
        draws: &Draws,
        ordinal: i32,
        is_capturing: bool,
    ) -> PyResult<()> {
        let py = generator.py();
        let state = if is_capturing {
            let module = py.import("qfuse._torch.generators")?;
            State::Captured(
                module
                    .call_method1("state_on_device", (generator, ordinal, draws.count))?
                    .extract()?,
            )
        } else {
            let seed = generator.call_method0(intern!(py, "initial_seed"))?.extract()?;
            let offset: u64 = generator.call_method0(intern!(py, "get_offset"))?.extract()?;
            generator.call_method1(
                intern!(py, "set_offset"),
                (offset.wrapping_add(draws.count as u64),),
            )?;
            State::Known([seed, offset])
        };
        self.0.push((generator.clone(), state));
        Ok(())
    }

    /// Of each seed and offset. They are good for as long as this stays put.
    pub fn addresses(&self) -> impl Iterator<Item = PyResult<usize>> {
        self.0.iter().flat_map(|(_, state)| {
            [0, 1].map(|n| match state {
                State::Known(numbers) => Ok(std::ptr::from_ref(&numbers[n]) as usize),
                State::Captured(tensors) => address(&tensors[n]),
            })
        })
    }

    /// Puts the generators back, for a run that PyTorch is to make instead.
    pub fn give_back(&self) -> PyResult<()> {
        self.0.iter().rev().try_for_each(|(generator, state)| match state {
            State::Known([_, offset]) => generator.call_method1("set_offset", (offset,)).map(drop),
            State::Captured(_) => Ok(()),
        })
    }
}
