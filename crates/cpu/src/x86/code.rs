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
    streaming: Option<(usize, i64)>,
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
        streaming: assembled.streaming,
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

    /// Where a call on these operands starts: in the streaming code, if they are aligned for it.
    fn entry(&self, operands: impl Iterator<Item = (i64, i64)>) -> usize {
        let Some((entry, alignment)) = self.streaming else { return self.entry };
        let mut streamed = operands.zip(&self.routine.operands).filter(|each| each.1.streamed);
        let aligned = streamed.all(|((address, step), _)| (address | step) % alignment == 0);
        if aligned { entry } else { self.entry }
    }

    /// Runs the code on each operand's address and the step between its rows. `arguments` is only
    /// room to lay them out in.
    ///
    /// # Safety
    /// There is at least one row and column, the operands' memory covers them all, and `work` is
    /// [`Code::spill_bytes`] long. The thread has a store fence before another reads the results.
    pub unsafe fn call(
        &self,
        [rows, cols]: [i64; 2],
        operands: impl Iterator<Item = (i64, i64)> + Clone,
        arguments: &mut Vec<i64>,
        work: *mut u8,
    ) {
        let entry = self.entry(operands.clone());
        // Only whole vectors in a loop move the cursors.
        let walked =
            if self.routine.vectors.is_some() { 0 } else { cols & -lanes(self.routine.isa) };
        arguments.clear();
        arguments.extend([rows, cols]);
        for ((address, step), operand) in operands.zip(&self.routine.operands) {
            arguments.extend([address, step - operand.advance(walked)]);
        }
        // SAFETY: `assemble` put a function of this signature at `entry`, for an instruction set
        // that this processor was found to have.
        unsafe {
            let function: unsafe extern "sysv64" fn(*mut i64, *mut u8) =
                std::mem::transmute(self.memory[entry..].as_ptr());
            function(arguments.as_mut_ptr(), work);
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
            if self.streaming.is_some_and(|(entry, _)| entry as u64 == instruction.ip()) {
                text += "streaming, for aligned rows:\n";
            }
            text += &format!("{:6X}  ", instruction.ip());
            formatter.format(&instruction, &mut text);
            text.push('\n');
        }
        text
    }
}

#[cfg(test)]
mod tests {
    use qfuse_ir::DType;

    use super::*;
    use crate::Isa;
    use crate::schedule::routine::{Node, Operand, Pattern, Write};

    /// Generating code takes no processor that can run it.
    #[test]
    fn only_aligned_rows_are_streamed() {
        for (isa, dtype, alignment) in [
            (Isa::Avx2, DType::U8, 32),
            (Isa::Avx2, DType::F64, 32),
            (Isa::Avx512, DType::U8, 64),
            (Isa::Avx512, DType::BF16, 64),
            (Isa::Avx512, DType::F32, 64),
        ] {
            let operand =
                |streamed| Operand { dtype, pattern: Pattern::Contiguous, padded: false, streamed };
            let write = Write { operand: 1, nodes: vec![0], combine: None, accumulates: false };
            let code = compile(Routine {
                isa,
                vectors: None,
                operands: vec![operand(false), operand(true)],
                nodes: vec![Node::Read { operand: 0, phase: 0 }],
                writes: vec![write],
            })
            .unwrap();
            let text = code.disassembly();
            let (plain, streaming) = text.split_once("streaming").unwrap();
            assert!(!plain.contains("vmovntps") && streaming.contains("vmovntps"));
            let streams = |rows| code.entry([(1, 1), rows].into_iter()) != code.entry;
            let (whole, half) = (alignment, alignment / 2);
            assert_eq!(
                [(whole, whole), (half, whole), (whole, half)].map(streams),
                [true, false, false]
            );
        }
    }
}
