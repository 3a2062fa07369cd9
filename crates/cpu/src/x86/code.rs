//! Generated code in executable memory, shared by every kernel that has the same routine.

use std::sync::atomic::Ordering;
use std::sync::{Arc, LazyLock, Mutex, PoisonError};

use iced_x86::{Decoder, DecoderOptions, Formatter, IntelFormatter};
use memmap2::{Mmap, MmapMut};
use rustc_hash::FxHashMap;

use super::assemble::assemble;
use super::perf;
use crate::Error;
use crate::schedule::routine::{Routine, lanes};

/// Past this many routines, those that no kernel holds are dropped.
const KEPT_ROUTINES: usize = 4096;

pub struct Code {
    routine: Arc<Routine>,
    memory: Mmap,
    entry: usize,
    work_bytes: usize,
}

/// The code for a routine.
pub fn compile(routine: Routine) -> Result<Arc<Code>, Error> {
    static COMPILED: LazyLock<Mutex<FxHashMap<Arc<Routine>, Arc<Code>>>> =
        LazyLock::new(Mutex::default);
    let compiled = || COMPILED.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(code) = compiled().get(&routine) {
        return Ok(code.clone());
    }
    crate::COMPILATIONS.fetch_add(1, Ordering::Relaxed);
    let assembled = assemble(&routine).expect("every instruction that is selected can be encoded");
    // The memory is writable and then executable, never both.
    let mut memory = MmapMut::map_anon(assembled.bytes.len())?;
    memory.copy_from_slice(&assembled.bytes);
    let routine = Arc::new(routine);
    let code = Arc::new(Code {
        routine: routine.clone(),
        memory: memory.make_exec()?,
        entry: assembled.entry,
        work_bytes: assembled.work_bytes,
    });
    let _unnamed = perf::announce(&code.memory[code.entry..], || routine.to_string());
    let mut compiled = compiled();
    if compiled.len() >= KEPT_ROUTINES {
        compiled.retain(|_, code| Arc::strong_count(code) > 1);
    }
    compiled.insert(routine, code.clone());
    Ok(code)
}

impl Code {
    /// The bytes of working memory that a call needs.
    pub fn spill_bytes(&self) -> usize {
        self.work_bytes
    }

    /// Lays out a call's arguments from each operand's address and the step between its rows.
    pub fn arguments(
        &self,
        rows: i64,
        cols: i64,
        operands: impl Iterator<Item = (i64, i64)>,
        out: &mut Vec<i64>,
    ) {
        // Only whole vectors in a loop move the cursors.
        let walked =
            if self.routine.vectors.is_some() { 0 } else { cols & -lanes(self.routine.isa) };
        out.clear();
        out.extend([rows, cols]);
        for ((address, step), operand) in operands.zip(&self.routine.operands) {
            out.extend([address, step - operand.advance(walked)]);
        }
    }

    /// # Safety
    /// `arguments` were laid out by [`Code::arguments`] for at least one row and column of valid
    /// memory, and `work` is [`Code::spill_bytes`] long.
    pub unsafe fn call(&self, arguments: *mut i64, work: *mut u8) {
        // SAFETY: `assemble` put a function of this signature at `entry`, for an instruction set
        // that this processor was found to have.
        unsafe {
            let function: unsafe extern "sysv64" fn(*mut i64, *mut u8) =
                std::mem::transmute(self.memory[self.entry..].as_ptr());
            function(arguments, work);
        }
    }

    pub fn disassembly(&self) -> String {
        let (mut formatter, mut text) = (IntelFormatter::new(), format!("{}:\n", self.routine));
        formatter.options_mut().set_space_after_operand_separator(true);
        formatter.options_mut().set_branch_leading_zeros(false);
        for instruction in Decoder::with_ip(
            64,
            &self.memory[self.entry..],
            self.entry as u64,
            DecoderOptions::NONE,
        ) {
            text += &format!("{:6X}  ", instruction.ip());
            formatter.format(&instruction, &mut text);
            text.push('\n');
        }
        text
    }
}
