//! What the names and sizes of a save's files say about it. No weights are ever opened.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

/// One file of a save.
#[derive(Clone, Debug)]
pub struct SaveFile {
    /// Relative to the save's directory, or the file's own name where the save is not one.
    pub path: PathBuf,
    pub bytes: u64,
    pub disk_bytes: u64,
    pub modified: SystemTime,
}

impl SaveFile {
    pub fn name(&self) -> &[u8] {
        self.path.file_name().map_or(&[], OsStr::as_bytes)
    }

    fn is_weights(&self) -> bool {
        let extensions = ["safetensors", "bin", "pt", "pth", "distcp"];
        self.path.extension().is_some_and(|found| extensions.iter().any(|known| found == *known))
            && !["training_args.bin", "scheduler.pt"].iter().any(|n| self.name() == n.as_bytes())
    }
}

/// What shows that a save was written to its end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Evidence {
    /// The file that its framework writes last is there.
    Marked,
    /// The layout has no such file, so only its size beside earlier saves can tell.
    Unmarked,
    Unfinished,
}

impl Evidence {
    pub fn marked_if(found: bool) -> Self {
        if found { Self::Marked } else { Self::Unfinished }
    }

    pub fn unmarked_if(found: bool) -> Self {
        if found { Self::Unmarked } else { Self::Unfinished }
    }

    pub fn or(self, other: Self) -> Self {
        if self == Self::Unfinished { other } else { self }
    }
}

/// A name under which stage-out or a framework writes before it renames.
pub fn is_temporary(name: &[u8]) -> bool {
    name.starts_with(b".sstage-") || name.ends_with(b".tmp") || holds(name, ".orbax-checkpoint-tmp")
}

pub fn holds(name: &[u8], part: &str) -> bool {
    name.windows(part.len()).any(|window| window == part.as_bytes())
}

/// All the files of one save.
#[derive(Clone, Copy)]
pub struct SaveFiles<'a>(pub &'a [SaveFile]);

impl SaveFiles<'_> {
    pub fn has(self, path: &str) -> bool {
        self.0.iter().any(|file| file.path.as_os_str() == path)
    }

    /// Whether a file at any depth has a name with this beginning and end.
    pub fn any(self, start: &str, end: &str) -> bool {
        self.named(start, end).next().is_some()
    }

    fn named(&self, start: &str, end: &str) -> impl Iterator<Item = &SaveFile> {
        self.0.iter().filter(move |file| {
            file.name().starts_with(start.as_bytes()) && file.name().ends_with(end.as_bytes())
        })
    }

    pub fn has_under(self, directory: &str) -> bool {
        self.0.iter().any(|file| file.path.starts_with(directory))
    }

    pub fn has_weights_under(self, directory: &str) -> bool {
        self.0.iter().any(|file| file.path.starts_with(directory) && file.is_weights())
    }

    pub fn has_optimizer(self) -> bool {
        self.0.iter().any(|file| holds(file.path.as_os_str().as_bytes(), "optim"))
    }

    /// Signs of a write in progress, whatever the layout.
    pub fn being_written(self) -> bool {
        let mut parts = self.0.iter().flat_map(|file| &file.path);
        self.0.iter().all(|file| file.bytes == 0)
            || parts.any(|part| is_temporary(part.as_bytes()))
            || self.has("checkpoint-is-incomplete.txt")
            || (self.any("", ".distcp") && self.sharded() == Evidence::Unfinished)
    }

    /// torch.distributed.checkpoint: the index follows the shards. An overwrite leaves the old
    /// index beside newer shards.
    pub fn sharded(self) -> Evidence {
        const CLOCK_SKEW: Duration = Duration::from_secs(5);
        let indexes = [".metadata", "metadata.json", "model.safetensors.index.json"];
        let index = indexes.iter().filter_map(|end| self.newest(end)).max();
        let shard = self.newest(".distcp");
        Evidence::marked_if(
            self.has_weights_under("")
                && index.is_some_and(|index| {
                    shard.is_none_or(|shard| {
                        shard.duration_since(index).unwrap_or_default() <= CLOCK_SKEW
                    })
                }),
        )
    }

    fn newest(self, end: &str) -> Option<SystemTime> {
        self.named("", end).map(|file| file.modified).max()
    }

    /// Whether all the shards are there, where each name gives their number after `before_total`.
    pub fn all_shards(self, before_total: &str) -> bool {
        let total = |file: &SaveFile| {
            let (_, rest) = str::from_utf8(file.name()).ok()?.rsplit_once(before_total)?;
            rest.split(|c: char| !c.is_ascii_digit()).next()?.parse::<usize>().ok()
        };
        let totals: Vec<usize> = self.0.iter().filter_map(total).collect();
        totals.iter().all(|&total| totals.len() >= total)
    }
}
