//! The name of every exact rewrite, shared or a target's own, so that each can be switched off to
//! find a fault. No result depends on which are on.

use std::fmt;
use std::str::FromStr;

macro_rules! rewrites {
    ($($variant:ident = $name:literal,)*) => {
        /// An exact rewrite. The code that asks for it states its precondition.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[allow(missing_docs)]
        pub enum Rewrite {
            $($variant,)*
        }

        const NAMES: &[(Rewrite, &str)] = &[$((Rewrite::$variant, $name),)*];
    };
}

rewrites! {
    FoldConstants = "fold_constants",
    DropNeutralOperand = "drop_neutral_operand",
    DropIdleOp = "drop_idle_op",
    DecideComparison = "decide_comparison",
    SimplifySelect = "simplify_select",
    ShortenConversions = "shorten_conversions",
    NarrowIntegers = "narrow_integers",
    MergeShifts = "merge_shifts",
    DivideByPowerOfTwo = "divide_by_power_of_two",
    DivideByChoice = "divide_by_choice",
    RoundToStep = "round_to_step",
    SaturateInTheCast = "saturate_in_the_cast",
    TestBoolDirectly = "test_bool_directly",
    StraightThrough = "straight_through",
    ShiftBoolBySelecting = "shift_bool_by_selecting",
    RespellSteps = "respell_steps",
    RollLoops = "roll_loops",
    FlattenExtremes = "flatten_extremes",
    CompareF16AsBits = "compare_f16_as_bits",
    KeepLowBits = "keep_low_bits",
    RoundToBf16BySplitting = "round_to_bf16_by_splitting",
    RoundByAdding = "round_by_adding",
    ClampAsInteger = "clamp_as_integer",
    DivideByReciprocal = "divide_by_reciprocal",
    ComputeInPairs = "compute_in_pairs",
    ComputeInBytes = "compute_in_bytes",
}

impl Rewrite {
    /// Every rewrite.
    pub fn all() -> impl Iterator<Item = Rewrite> {
        NAMES.iter().map(|entry| entry.0)
    }
}

impl fmt::Display for Rewrite {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(NAMES[*self as usize].1)
    }
}

/// Which rewrites are on. By default all are.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Switches {
    off: u64,
}

impl Switches {
    /// Every rewrite but those that `QFUSE_DISABLE` names.
    pub fn from_environment() -> Result<Switches, UnknownRewrite> {
        std::env::var("QFUSE_DISABLE").unwrap_or_default().parse()
    }

    /// Whether a rewrite may be applied.
    pub fn is_on(self, rewrite: Rewrite) -> bool {
        self.off >> rewrite as u32 & 1 == 0
    }
}

/// A name that no rewrite has.
#[derive(Clone, Debug, thiserror::Error)]
#[error("QFUSE_DISABLE: `{0}` is not a rewrite: choose from all, {names}", names = all_names())]
pub struct UnknownRewrite(String);

fn all_names() -> String {
    NAMES.iter().map(|entry| entry.1).collect::<Vec<_>>().join(", ")
}

impl FromStr for Switches {
    type Err = UnknownRewrite;

    /// Switches off the rewrites in a list with commas, or `all`.
    fn from_str(list: &str) -> Result<Switches, UnknownRewrite> {
        let mut names = list.split(',').map(str::trim).filter(|name| !name.is_empty());
        let off =
            names.try_fold(0, |off, name| match NAMES.iter().find(|entry| entry.1 == name) {
                Some(entry) => Ok(off | 1 << entry.0 as u32),
                None if name == "all" => Ok(u64::MAX),
                None => Err(UnknownRewrite(name.into())),
            })?;
        Ok(Switches { off })
    }
}
