//! Chooses the options with which to stage the sources, and says why.

use std::ffi::OsString;
use std::fmt;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use serde::Serialize;

use super::{Need, Part, Room};
use crate::cli::on_nodes;
use crate::cli::selection::Selection;
use sstage_base::message::{Result, bytes, quoted, shown};
use sstage_base::url::is_url;
use sstage_site::config::Config;
use sstage_site::image::{HEAD_BYTES, ImageFormat};
use sstage_state::Dir;

/// A copy that takes less is not worth being read-only for.
const SECONDS_FOR_CACHE: f64 = 2.0;
const SECONDS_FOR_BACKGROUND: f64 = 10.0;
/// Less fits any node, so the controller need not be asked.
const SURELY_FITS: u64 = 1 << 30;

#[derive(Default, Serialize)]
pub struct Advice {
    /// Commands to run once, before the first job.
    first: Vec<String>,
    /// For sbatch, each quoted for a shell. There are none if the data cannot be staged.
    options: Vec<String>,
    why: Vec<String>,
    pub disk_bytes_a_node: u64,
}

pub struct Adviser<'a> {
    config: &'a Config,
    selection: &'a Selection,
    total: Need,
    /// A node's disk, and what a job may take of it. `None` if that is not known.
    disk: Option<(u64, u64)>,
}

impl<'a> Adviser<'a> {
    pub fn new(
        config: &'a Config,
        selection: &'a Selection,
        here: Option<&Room>,
        total: Need,
    ) -> Self {
        let of_here = |room: &Room| {
            let disk = nix::sys::statvfs::fstatvfs(Dir::open(&room.root).ok()?).ok()?;
            Some((disk.blocks() * disk.fragment_size(), room.free_bytes))
        };
        let of_cluster = || {
            let nodes = (total.disk_bytes > SURELY_FITS)
                .then(|| on_nodes::look_up(config, None).ok())??;
            let size = nodes.iter().map(|node| node.tmp_bytes).max().filter(|&size| size > 0)?;
            Some((size, size.saturating_sub(config.scratch.reserve.of(size))))
        };
        Self { config, selection, total, disk: here.and_then(of_here).or_else(of_cluster) }
    }

    pub fn advise(&self, parts: &[Part]) -> Result<Advice> {
        let mut advice = Advice { disk_bytes_a_node: self.total.disk_bytes, ..Advice::default() };
        let room = self.disk.map_or(u64::MAX, |(_, room)| room);
        let mut divided = None;
        if self.total.disk_bytes > room {
            let can_divide =
                |part: &&Part| part.is_glob || (!self.selection.extract && part.need.files > 1);
            let largest = parts.iter().filter(can_divide).max_by_key(|part| part.need.disk_bytes);
            let size = largest.map_or(0, |part| part.need.disk_bytes);
            let (rest, room_text) = (self.total.disk_bytes - size, bytes(room));
            // Shares are of whole files, so they are not quite even.
            let nodes = (size + size / 10).div_ceil(room.saturating_sub(rest).max(1)).max(2);
            let Some(part) = largest.filter(|part| rest < room && nodes <= part.need.files) else {
                advice.why.push(format!(
                    "a node has room for {room_text}, and `split` divides only whole files: read it in place, or cut it into shards"
                ));
                return Ok(advice);
            };
            advice.options.push(format!("--nodes={nodes}"));
            advice.why.push(format!(
                "split: a node has room for {room_text}, so each of {nodes} or more nodes gets a share of {}, and the program must read only its node's",
                shown(&part.path)
            ));
            (divided, advice.disk_bytes_a_node) = (Some(&part.path), rest + size.div_ceil(nodes));
        }
        for (index, part) in parts.iter().enumerate() {
            // Such a copy has no name of its own, and in the top of scratch it is not always cached.
            let name = if index == 0 { "data".into() } else { format!("data{}", index + 1) };
            let option = self.option(part, &name, divided == Some(&part.path), &mut advice)?;
            advice.options.push(quoted(&option));
        }
        if advice.first.len() < parts.len() {
            advice.options.extend(self.selection.exclude_options().map(|option| quoted(&option)));
        }
        if advice.why.is_empty() {
            advice.why.push(
                "it is read quickly, so a plain copy will do, which the job may also change".into(),
            );
        }
        Ok(advice)
    }

    fn option(
        &self,
        part: &Part,
        name: &str,
        is_divided: bool,
        advice: &mut Advice,
    ) -> Result<OsString> {
        let (selection, source) = (self.selection, shown(&part.path));
        let mut flags = Vec::new();
        let mut add = |flag: &'static str, why: String| {
            flags.push(flag);
            advice.why.push(format!("{flag}: {why}"));
        };
        let packs = part.pack && !is_divided && !selection.follow;
        let is_image = packs || (!selection.extract && is_image(&part.path));
        if packs {
            add(
                "mount",
                format!(
                    "{source} takes longer for the number of its files than for their size, and an image travels as one"
                ),
            );
        } else if is_image {
            add("mount", format!("{source} is an image, which the job sees as a directory"));
        }
        let size = if is_divided { advice.disk_bytes_a_node } else { part.need.disk_bytes };
        let cache =
            self.config.cache.max_size.of(self.disk.map_or(u64::MAX >> 8, |(disk, _)| disk));
        if size <= cache && (part.need.seconds >= SECONDS_FOR_CACHE || packs || is_url(&part.path))
        {
            add(
                "cache",
                format!("later jobs on a node need not read {source} again; the copy is read-only"),
            );
        }
        let is_whole = !(part.is_glob || selection.extract || selection.follow)
            && selection.exclude.is_empty();
        let can_stand_in = packs || (is_whole && !is_divided && !is_url(&part.path));
        if can_stand_in && part.need.seconds >= SECONDS_FOR_BACKGROUND {
            add(
                "background",
                format!(
                    "the job starts at once, and reads {source} in place until the copy is whole"
                ),
            );
        }
        flags.extend(is_divided.then_some("split"));
        if !packs {
            return selection.option(
                &part.path,
                if part.is_glob || selection.extract { name } else { "" },
                &flags,
            );
        }
        let mut image =
            part.path.file_name().filter(|_| !part.is_glob).unwrap_or(name.as_ref()).to_owned();
        image.push(".sqsh");
        let excludes = selection.exclude.iter().map(|glob| format!(" --exclude {}", quoted(glob)));
        advice.first.push(format!(
            "sstage pack {} {}{}",
            quoted(&part.path),
            quoted(&image),
            excludes.collect::<String>()
        ));
        selection.option(&PathBuf::from(image), "", &flags)
    }
}

fn is_image(path: &Path) -> bool {
    let mut head = Vec::new();
    let read = |file: File| file.take(HEAD_BYTES as u64).read_to_end(&mut head);
    path.is_file()
        && File::open(path).and_then(read).is_ok()
        && ImageFormat::of_head(&head).is_some()
}

impl fmt::Display for Advice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.first.iter().try_for_each(|command| writeln!(f, "first, once: {command}"))?;
        match self.options.is_empty() {
            true => f.write_str("do not stage it")?,
            false => write!(f, "use: {}", self.options.join(" "))?,
        }
        self.why.iter().try_for_each(|why| write!(f, "\n  {why}"))
    }
}
