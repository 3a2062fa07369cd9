//! The blocks of a file, a folder, standard input or a string, read a chunk at a time.

use std::collections::VecDeque;
use std::fs::{self, File};
use std::io::{self, Cursor, Read};
use std::path::Path;

use walkdir::WalkDir;

use crate::context::Title;
use crate::error::{Error, Limit, Warnings};
use crate::scan::{Block, Scanner};
use crate::text::{Decoder, Piece, Unwrapper};

/// Files in a folder that hold no graph, or only quote one.
const IRRELEVANT: &str = "json css js svg png so o pyc pt pth bin safetensors pkl cubin zip";

struct Unopened {
    file: String,
    bytes: Box<dyn Read + Send>,
    title: Option<Title>,
}

struct Current {
    file: String,
    decoder: Decoder,
    unwrapper: Unwrapper,
    scanner: Scanner,
}

#[derive(Default)]
pub struct Blocks {
    single: Option<Unopened>,
    folder: Option<walkdir::IntoIter>,
    current: Option<Current>,
    ready: VecDeque<Block>,
    pub warnings: Warnings,
}

fn unreadable(path: &Path) -> impl FnOnce(io::Error) -> Error {
    move |cause| Error::Unreadable { file: path.display().to_string(), cause }
}

impl Blocks {
    pub fn open(path: &Path) -> Result<Self, Error> {
        if path == Path::new("-") {
            return Ok(Self::from_bytes("-", Box::new(io::stdin())));
        }
        if path.is_dir() {
            fs::read_dir(path).map_err(unreadable(path))?;
            let folder = Some(WalkDir::new(path).sort_by_file_name().into_iter());
            return Ok(Self { folder, ..Self::default() });
        }
        let file = File::open(path).map_err(unreadable(path))?;
        Ok(Self::from_bytes(&path.display().to_string(), Box::new(file)))
    }

    pub fn from_text(text: &str) -> Self {
        Self::from_bytes("<text>", Box::new(Cursor::new(text.as_bytes().to_vec())))
    }

    pub fn from_bytes(file: &str, bytes: Box<dyn Read + Send>) -> Self {
        let single = Some(Unopened { file: file.to_owned(), bytes, title: None });
        Self { single, ..Self::default() }
    }

    /// The next block. `proceed` is asked before each chunk.
    pub fn next(&mut self, proceed: &mut dyn FnMut() -> bool) -> Result<Option<Block>, Error> {
        while self.ready.is_empty() {
            if !proceed() {
                return Err(Error::Interrupted);
            }
            if self.current.is_some() {
                self.read_chunk()?;
                continue;
            }
            let Some(unopened) = self.single.take().or_else(|| self.next_in_folder()) else {
                return Ok(None);
            };
            match self.start(unopened, proceed) {
                Err(error @ (Error::Unreadable { .. } | Error::Packed { .. }))
                    if self.folder.is_some() =>
                {
                    self.warnings.add(error.to_string());
                }
                started => started?,
            }
        }
        Ok(self.ready.pop_front())
    }

    /// Links to files are read. Links to folders are not followed, as they may loop.
    fn next_in_folder(&mut self) -> Option<Unopened> {
        loop {
            let path = match self.folder.as_mut()?.next()? {
                Ok(entry) => entry.into_path(),
                Err(cause) => {
                    self.warnings.add(cause.to_string());
                    continue;
                }
            };
            let extension = path.extension().and_then(|text| text.to_str()).unwrap_or_default();
            if !path.is_file() || IRRELEVANT.split(' ').any(|it| it == extension) {
                continue;
            }
            // tlparse names each file after the record that it holds.
            let title = path.file_stem().map(|stem| Title::new(&stem.to_string_lossy()));
            let title = title.filter(|title| title.kind.is_some());
            match File::open(&path).map_err(unreadable(&path)) {
                Ok(bytes) => {
                    let file = path.display().to_string();
                    return Some(Unopened { file, bytes: Box::new(bytes), title });
                }
                Err(error) => self.warnings.add(error.to_string()),
            }
        }
    }

    fn start(
        &mut self,
        unopened: Unopened,
        proceed: &mut dyn FnMut() -> bool,
    ) -> Result<(), Error> {
        let Unopened { file, bytes, title } = unopened;
        let decoder = Decoder::new(bytes, &file, proceed)?;
        if decoder.is_empty && self.folder.is_none() {
            self.warnings.add(format!("{file} is empty"));
        }
        let scanner = Scanner::new(&file, title);
        self.current = Some(Current { file, decoder, unwrapper: Unwrapper::default(), scanner });
        Ok(())
    }

    fn read_chunk(&mut self) -> Result<(), Error> {
        let Some(Current { file, decoder, unwrapper, scanner }) = &mut self.current else {
            return Ok(());
        };
        let mut done = Vec::new();
        let more = decoder.advance(&mut |piece| match piece {
            Piece::Line(raw, number) => {
                unwrapper.unwrap(raw, number, &mut |writer, line| {
                    scanner.read(writer, &line, &mut done);
                });
            }
            Piece::TooLong(number) => {
                scanner.skip_line(number);
                let limit = Limit::LineBytes;
                self.warnings
                    .add(format!("{file}: line {number} is over {limit}, and was skipped"));
            }
        });
        if let Err(cause) = &more {
            self.warnings
                .add(format!("{file} is truncated or damaged, and was read in part: {cause}"));
        }
        if !more.unwrap_or(false) {
            unwrapper
                .finish(decoder.line(), &mut |writer, line| scanner.read(writer, &line, &mut done));
            scanner.finish(&mut done);
            let (is_binary, headless) = (decoder.has_zeros && !scanner.has_graph, scanner.headless);
            let file = std::mem::take(file);
            self.current = None;
            if is_binary && self.folder.is_none() {
                return Err(Error::NotText { file });
            } else if let Some(line) = headless {
                self.warnings.add(format!(
                    "{file}: line {line} is in a graph whose first line is missing or unreadable"
                ));
            }
        }
        self.ready.extend(done);
        Ok(())
    }
}
