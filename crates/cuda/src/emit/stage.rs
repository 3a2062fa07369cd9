//! Fills and empties the stages that [`crate::staging`] has laid out.

use qfuse_ir::DType;
use qfuse_plan::Axis;

use super::text::{guard, sum, times};
use super::{Emitter, Parameter};
use crate::products::{Slots, TILE};
use crate::staging::Stage;
use crate::streams::{WARP, base_align};

/// The row of a stage that the C variable `row` counts.
struct Row {
    /// Its bytes from the group's first, and how many of its own are inside the tensor.
    start: String,
    length: String,
    /// The tests that it is inside at all.
    inside: Vec<String>,
}

impl Emitter<'_> {
    fn row_of(&mut self, Stage { group, footprint: print, .. }: &Stage) -> Row {
        let (first, (edge, step)) = (group.members[0], print.steps[print.joined - 1]);
        let mut terms =
            vec![times(&self.block_start(edge), self.access_step(first, &group.access, edge))];
        let mut inside = Vec::new();
        for &(axis, step) in &print.steps[print.joined..] {
            let own = format!(
                "(int)((unsigned)row / {} % {})",
                step / print.pitch,
                self.splits[axis].span()
            );
            self.out.line(format!(
                "const {} at{axis} = {};",
                self.index,
                sum([self.block_start(axis), own])
            ));
            if self.splits[axis].ragged {
                inside.push(format!("at{axis} < {}", self.extent(axis)));
            }
            terms.push(times(&format!("at{axis}"), self.access_step(first, &group.access, axis)));
        }
        let mut length = print.run.to_string();
        if self.splits[edge].ragged {
            let (left, span) = (
                format!("{} - {}", self.extent(edge), self.block_start(edge)),
                self.splits[edge].span(),
            );
            length = times(&format!("(int)min({left}, ({}){span})", self.index), step);
        }
        Row { start: sum(terms), length, inside }
    }

    /// Whether the tensor may end within a row of a stage.
    fn is_cut_short(&self, Stage { footprint, .. }: &Stage) -> bool {
        self.splits[footprint.steps[footprint.joined - 1].0].ragged
    }

    /// Moves a stage's rows to or from memory, with neighbouring threads on neighbouring bytes.
    pub(super) fn copy_stage(&mut self, number: usize, stage: &Stage) {
        let Stage { group, footprint: print, swizzle, slots } = stage;
        let (threads, width) = (self.threads(), print.width);
        if let Some(slots) = *slots {
            return self.multiply_into(number, stage, slots);
        }
        // A row that starts anywhere overlaps one more aligned piece.
        let in_row = print.pitch / width + i64::from(print.is_skewed);
        let pieces = print.rows * in_row;
        self.out.open(format!("FOR(n, {}) ", (pieces - 1) / threads + 1));
        self.out.line(format!("const unsigned piece = n * {threads} + threadIdx.x;"));
        self.out
            .line(format!("const int row = piece / {in_row}, along = piece % {in_row} * {width};"));
        let Row { start, length, mut inside } = self.row_of(stage);
        if group.is_written {
            inside.extend(self.first_block_only(self.kernel.axes() - group.access.at.axes()));
        }
        inside.extend((pieces % threads != 0).then(|| format!("piece < {pieces}")));
        if self.is_cut_short(stage) && !print.is_skewed {
            inside.push(format!("along < {length}"));
        }
        let first = self.pointer(
            format!("{}_stage{number}", group.access.buffer),
            &group.access,
            group.is_written,
        );
        let (start, row) = (format!("{first} + ({start})"), times("row", print.pitch));
        let staged = format!("stage{number} + swizzled<{swizzle}>({row} + along)");
        self.out.line(
            guard(&inside)
                + &match group.is_written {
                    true if print.is_skewed => format!(
                        "copy_skewed<{swizzle}>({start}, stage{number}, {row}, along, {length});"
                    ),
                    true => format!("copy<{width}>({start} + along, {staged});"),
                    false => format!("copy<{width}>({staged}, {start} + along);"),
                },
        );
        self.out.close();
    }

    /// Fills a stage with its part of a product. A slot that is outside computes the first row, and stores nothing.
    fn multiply_into(&mut self, number: usize, stage: &Stage, slots: Slots) {
        let Slots { product, per_row, count, is_aligned, tiles } = slots;
        let (bytes, offset) = (product.row_bytes(), stage.group.access.at.offset);
        let factors =
            [("left", product.factors[0], offset / bytes), ("right", product.factors[1], 0)];
        let [(left, left_step, left_align), (right, right_step, right_align)] =
            factors.map(|(side, factor, skipped)| {
                let address =
                    Parameter::Address(factor.buffer(), factor.offset + skipped * factor.step);
                let first = self.parameter("const char*", format!("{side}{number}"), address);
                let bits = base_align(self.graph, factor.buffer()) | factor.offset | factor.step;
                (
                    first,
                    self.step(format!("{side}{number}_step"), factor.step, false),
                    1 << bits.trailing_zeros(),
                )
            });
        let each = tiles * TILE;
        self.out.open(format!("if (threadIdx.x / {WARP} * {each} < {count}) "));
        self.out.line(format!("Slots<{}> slots;", 2 * tiles));
        self.out.open(format!("FOR(n, {}) ", 2 * tiles));
        self.out.line(format!("const int slot = (int)(threadIdx.x / {WARP} * {each} + threadIdx.x % {WARP} / 4) + n * 8;"));
        self.out.line(match stage.footprint.rows {
            1 => "const int row = 0, within = slot;".into(),
            _ => format!(
                "const int row = (unsigned)slot / {per_row}, within = (unsigned)slot % {per_row};"
            ),
        });
        let Row { start, length, mut inside } = self.row_of(stage);
        self.out.line(format!(
            "const unsigned {} start = {};",
            self.index,
            sum([start, (offset % bytes).to_string()])
        ));
        let skew = if is_aligned { String::new() } else { format!(" - (int)(start % {bytes})") };
        self.out.line(format!("const int along = within * {bytes}{skew}, length = {length};"));
        inside.extend((count % each != 0).then(|| format!("slot < {count}")));
        inside.extend((!is_aligned || self.is_cut_short(stage)).then(|| "along < length".into()));
        let tests = if inside.is_empty() { "true".into() } else { inside.join(" && ") };
        self.out.line(format!("const bool is_inside = {tests};"));
        self.out.line(format!("slots.factor[n] = {left} + (is_inside ? ((long long)(start / {bytes}) + within) * {left_step} : 0);"));
        let row = times("row", stage.footprint.pitch);
        self.out.line(format!("slots.row[n] = {row}, slots.along[n] = along, slots.length[n] = is_inside ? length : 0;"));
        self.out.close();
        let piece = 1 << (stage.footprint.width | (bytes / 4)).trailing_zeros();
        let sizes =
            format!("{}, {}, {}", product.dtype == DType::BF16, product.depth, product.columns);
        let layouts =
            format!("{left_align}, {right_align}, {piece}, {is_aligned}, {}", stage.swizzle);
        self.out.line(format!(
            "multiply<{sizes}, {layouts}>(stage{number}, slots, {right}, {right_step});"
        ));
        self.out.close();
    }

    /// The block's first position along an axis.
    pub(super) fn block_start(&self, axis: Axis) -> String {
        let split = self.splits[axis];
        if split.blocked { times(&format!("block{axis}"), split.span()) } else { "0".into() }
    }
}
