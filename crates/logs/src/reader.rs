//! The crate's entry points.

use std::collections::HashSet;
use std::io::Read;
use std::path::Path;

use crate::error::Error;
use crate::files::Blocks;
use crate::formats::torchscript;
use crate::graph::Graph;
use crate::merge::Merger;

/// An iterator over the distinct graphs of a log, which holds only a few of them at a time.
pub struct Reader {
    blocks: Blocks,
    /// The digest of each block so far.
    seen: HashSet<u128>,
    merger: Merger,
}

impl Reader {
    fn new(blocks: Blocks) -> Self {
        Self { blocks, seen: HashSet::new(), merger: Merger::default() }
    }

    /// Reads a file, or the files under a folder in sorted order, or for `-` standard input.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, Error> {
        Blocks::open(path.as_ref()).map(Self::new)
    }

    /// Reads a stream, which graphs and messages will call `file`.
    pub fn from_bytes(file: &str, bytes: impl Read + Send + 'static) -> Self {
        Self::new(Blocks::from_bytes(file, Box::new(bytes)))
    }

    /// Reads a string.
    pub fn from_text(text: &str) -> Self {
        Self::new(Blocks::from_text(text))
    }

    /// The next graph. `proceed` is asked often, and gives [`Error::Interrupted`] by saying no.
    pub fn next_while(
        &mut self,
        mut proceed: impl FnMut() -> bool,
    ) -> Result<Option<Graph>, Error> {
        while !self.merger.is_full() {
            let Some(block) = self.blocks.next(&mut proceed)? else { break };
            if self.seen.insert(block.digest()) {
                for graph in block.parse() {
                    self.merger.add(graph, &block);
                }
            }
        }
        Ok(self.merger.pop())
    }

    /// What was skipped so far, such as an over-long line or the damaged end of a gzip file.
    pub fn warnings(&self) -> &[String] {
        &self.blocks.warnings.0
    }
}

impl Iterator for Reader {
    type Item = Result<Graph, Error>;

    fn next(&mut self) -> Option<Self::Item> {
        self.next_while(|| true).transpose()
    }
}

/// The IR of each complete `<GRAPH_EXPORT>` block of a log, repeats included, without prefixes.
/// `proceed` is as for [`Reader::next_while`].
pub fn torchscript_exports(
    path: impl AsRef<Path>,
    mut proceed: impl FnMut() -> bool,
) -> Result<Vec<String>, Error> {
    let mut blocks = Blocks::open(path.as_ref())?;
    let mut exports = Vec::new();
    while let Some(block) = blocks.next(&mut proceed)? {
        exports.extend(torchscript::exported_ir(&block).map(str::to_owned));
    }
    Ok(exports)
}
