//! The job options, from their text to a [`Request`].

use std::ffi::{CStr, OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::fields::{entries, fields, unescape};
use super::scratch_path::without_scratch_variable;
use super::{Feature, Pattern, Prune, Request, Split, Stage, StageOut, add_once, check_size};
use crate::config::prune::DEFAULT_KEEP;
use crate::config::{Level, SavePattern};
use crate::url_access;
use sstage_base::message::{Problem, Result, shown};
use sstage_base::ranges::has_range;
use sstage_base::stored::Bytes;
use sstage_base::url::{Scheme, Url, is_url, refuse_lost_slash, without_secrets};
use sstage_base::wildcards::{has_wildcards, is_recursive};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum JobOption {
    StageToScratch,
    StageExclude,
    StageOut,
    PruneCheckpoints,
    StorageChecks,
}

impl JobOption {
    pub const ALL: [Self; 5] = [
        Self::StageToScratch,
        Self::StageExclude,
        Self::StageOut,
        Self::PruneCheckpoints,
        Self::StorageChecks,
    ];

    /// Its name, the form of its value and its line in `--help`.
    pub fn help(self) -> [&'static CStr; 3] {
        match self {
            Self::StageToScratch => [
                c"stage-to-scratch",
                c"SRC[:DEST[:FLAGS]],...",
                c"Copy SRC, a path or a URL (s3, gs, az, hf, https), to $SSTAGE_DIR/DEST on every node before the job starts. DEST defaults to the last name of SRC, so flags alone are written SRC::FLAGS. FLAGS, joined by +: extract (unpack SRC), subdirs (each archive in a directory of its name), nested (archives inside are unpacked too), cache (a read-only copy that later jobs reuse), nocache (a private, writable copy), split (each node gets only its share), background (start at once, and read SRC until the copy is whole), mount (SRC is an image from sstage pack), optional (SRC may be missing), follow (copy what absolute links point to).",
            ],
            Self::StageExclude => [c"stage-exclude", c"GLOB,...", c"Leave names that match GLOB, such as '*.tmp', out of what --stage-to-scratch copies."],
            Self::StageOut => [
                c"stage-out",
                c"SRC:DEST[:FLAGS],...",
                c"When the job ends, copy $SSTAGE_DIR/SRC to DEST, a path or a URL (s3, gs, az). A glob's matches land inside DEST, and so does a file if DEST ends in /. Several nodes each write to DEST/NODE, unless DEST has %N. FLAGS, joined by +: merge (all nodes write to DEST itself), resume (SRC starts as what DEST holds; implies merge), live (finished files and checkpoints go to DEST while the job runs).",
            ],
            Self::PruneCheckpoints => [
                c"prune-checkpoints",
                c"DIR[:KEEP[:PATTERN]],...",
                c"When the job ends, keep the newest KEEP (default 3) checkpoints of each series under DIR, and move older ones to a trash. PATTERN, such as model_{n}.pt, names checkpoints that sstage does not know.",
            ],
            Self::StorageChecks => [c"storage-checks", c"deny|warn|off", c"With warn, the storage checks at submission refuse nothing. With off, they are skipped."],
        }
    }

    pub fn name(self) -> &'static str {
        self.help()[0].to_str().expect("option names are ASCII")
    }

    fn misused(self, cause: &str) -> Problem {
        let form = self.help()[1].to_string_lossy();
        Problem::new(cause)
            .hint(format!("write --{}={form} (a backslash protects , and :)", self.name()))
    }
}

/// Where relative paths and `~` start.
pub struct Place {
    pub work_dir: PathBuf,
    pub home: Option<PathBuf>,
}

impl Request {
    pub fn from_options(given: &[(JobOption, OsString)], place: &Place) -> Result<Self> {
        let mut request = Self::default();
        let mut exclude = Vec::new();
        for (option, value) in given {
            check_size(value.len())?;
            refuse_cut_query(*option, value)?;
            for entry in entries(value.as_bytes(), *option == JobOption::StageExclude) {
                request.add(*option, entry, place, &mut exclude).map_err(|problem| {
                    problem.within(format_args!(
                        "--{}={}",
                        option.name(),
                        shown(&shown_entry(entry))
                    ))
                })?;
            }
        }
        if request.stage.is_empty() && !exclude.is_empty() {
            return Err(Problem::new("--stage-exclude has nothing to apply to")
                .hint("give it together with the --stage-to-scratch that it is for"));
        }
        check_size(request.stage.len() * exclude.iter().map(|glob| glob.len()).sum::<usize>())?;
        request.stage.iter_mut().for_each(|stage| stage.exclude.clone_from(&exclude));
        request.validate()?;
        Ok(request)
    }

    fn add(
        &mut self,
        option: JobOption,
        entry: &[u8],
        place: &Place,
        exclude: &mut Vec<Bytes>,
    ) -> Result<()> {
        if entry.is_empty() {
            return Err(option.misused("an entry is empty; is a variable unset?"));
        }
        if option == JobOption::StageExclude {
            let glob = unescape(entry);
            globset::Glob::new(&glob.to_string_lossy())
                .map_err(|error| option.misused(&error.to_string()))?;
            add_once(exclude, Bytes(glob));
            return Ok(());
        }
        let fields = fields(entry);
        let fields: Vec<&OsStr> = fields.iter().map(OsString::as_os_str).collect();
        let none = OsStr::new("");
        match (option, &fields[..]) {
            (_, [first, ..]) if first.is_empty() => return Err(option.misused("the path is empty")),
            (JobOption::StageToScratch, [source, rest @ ..]) if rest.len() <= 2 => {
                refuse_lost_slash(entry)?;
                let [dest, flags] = [0, 1].map(|index| rest.get(index).copied().unwrap_or(none));
                let dest = without_scratch_variable(dest);
                let (mut entry, url) = (stage(source, dest, flags, place)?, Url::of(source)?);
                self.needs.extend(url.is_some().then_some(Feature::Url));
                entry.query = url.and_then(|url| url_access::add_query(&mut self.queries, &url));
                // At the top of scratch, a file has always kept its own name.
                if entry.inside && may_be_a_file(source) && entry.dest != Pattern::new(".") {
                    self.needs.insert(Feature::StageFileIntoDirectory);
                }
                self.needs.extend(entry.split.and(Some(Feature::Split)));
                self.needs.extend(entry.background.then_some(Feature::Background));
                self.needs.extend(entry.mount.then_some(Feature::Mount));
                self.needs.extend(entry.optional.then_some(Feature::Optional));
                self.needs.extend(entry.follow.then_some(Feature::Follow));
                let is_new_glob = is_recursive(source.as_ref()) || has_range(source.as_ref());
                self.needs.extend((entry.glob && is_new_glob).then_some(Feature::GlobTreeOrRange));
                self.needs.extend(entry.subdirs.then_some(Feature::Subdirs));
                self.needs.extend(entry.nested.then_some(Feature::Nested));
                self.needs.extend(entry.warm.then_some(Feature::CacheWarm));
                self.add_stage(entry);
            }
            (JobOption::StageOut, [source, dest, flags @ ..])
                if !dest.is_empty() && flags.len() <= 1 =>
            {
                let source = without_scratch_variable(source);
                let entry = stage_out(source, dest, flags.first().copied().unwrap_or(none), place)?;
                self.needs.extend(has_range(source.as_ref()).then_some(Feature::GlobTreeOrRange));
                if has_wildcards(source) {
                    self.needs.insert(Feature::StageOutGlob);
                } else if entry.inside && may_be_a_file(source) {
                    self.needs.insert(Feature::StageOutFileIntoDirectory);
                }
                self.needs.extend(is_url(dest).then_some(Feature::Url));
                self.needs.extend(entry.resume.then_some(Feature::Resume));
                self.needs.extend(entry.live.then_some(Feature::Live));
                add_once(&mut self.out, entry);
            }
            (JobOption::PruneCheckpoints, [dir, rest @ ..]) if rest.len() <= 2 => {
                if is_url(dir) {
                    return Err(Problem::new("checkpoints in a bucket cannot be pruned").hint(
                        "use the bucket's lifecycle rules, or name a path where it is mounted",
                    ));
                }
                let keep = match rest {
                    [] => Ok(DEFAULT_KEEP),
                    [keep, _] if keep.is_empty() => Ok(DEFAULT_KEEP),
                    [keep, ..] => keep.to_string_lossy().parse(),
                };
                let keep =
                    keep.map_err(|_| option.misused("KEEP must be a whole number, 1 or more"))?;
                let pattern = rest.get(1).map(|text| text.to_string_lossy().parse::<SavePattern>());
                let (dir, pattern) = (place.absolute(dir), pattern.transpose()?);
                add_once(&mut self.prune, Prune { dir, keep, pattern });
            }
            (JobOption::StorageChecks, [level]) => {
                let level = Level::try_from(level.to_string_lossy().into_owned());
                self.checks = Some(level.map_err(|why| option.misused(&why))?);
            }
            _ => return Err(option.misused("the entry has the wrong number of fields")),
        }
        // Refuses a huge list before the search for repeats becomes slow.
        if self.stage.len() + self.out.len() + self.prune.len() > super::MAX_ENTRIES {
            self.validate()?;
        }
        Ok(())
    }
}

fn stage(source: &OsStr, dest: &OsStr, flags: &OsStr, place: &Place) -> Result<Stage> {
    let misused = |cause: &str| JobOption::StageToScratch.misused(cause);
    let holds = |any: &[u8]| source.as_bytes().iter().any(|byte| any.contains(byte));
    let url = Url::of(source)?;
    let is_web = url.as_ref().is_some_and(|url| url.scheme == Scheme::Http);
    let glob = (holds(b"*?[") || has_range(source.as_ref())) && !is_web;
    let is_surely_glob = holds(b"*?") && !is_web;
    let (source, name) = match &url {
        // Nothing in it expands, as its percent signs are its own.
        Some(url) if is_web => {
            let literal = |text: String| Pattern::literal(text.as_ref());
            (literal(url.to_string()), url.last_name().map(|name| literal(name).as_path().into()))
        }
        Some(url) => {
            let slash = if url.is_prefix && !url.key.is_empty() { "/" } else { "" };
            (Pattern::new(format!("{url}{slash}")), url.last_name().map(OsString::from))
        }
        None => {
            let source = place.absolute(source);
            (source.clone(), source.as_path().file_name().map(OsString::from))
        }
    };
    if is_url(dest) {
        return Err(misused("DEST is a path inside scratch, and no URL"));
    }
    let (mut extract, mut background, mut mount, mut optional) = (false, false, false, false);
    let (mut cache, mut split, mut follow) = (None, None, false);
    let (mut subdirs, mut nested, mut warm) = (false, false, false);
    for flag in flags.to_string_lossy().to_ascii_lowercase().split_terminator('+') {
        match flag {
            "extract" => extract = true,
            "subdirs" => subdirs = true,
            "nested" => nested = true,
            "background" => background = true,
            "mount" => mount = true,
            "optional" => optional = true,
            "follow" => follow = true,
            "warm" => warm = true,
            "split" => split = Some(Split::Job),
            "cache" if cache != Some(false) => cache = Some(true),
            "nocache" if cache != Some(true) => cache = Some(false),
            "cache" | "nocache" => {
                return Err(misused("`cache` and `nocache` contradict each other"));
            }
            _ => {
                return Err(misused(&format!(
                    "`{flag}` is not a flag: use extract, subdirs, nested, cache, nocache, split, background, mount, optional or follow"
                )));
            }
        }
    }
    if flags.is_empty() && dest.to_string_lossy().split('+').any(|flag| flag == "extract") {
        let flags = shown(dest);
        return Err(Problem::new(format!("`{flags}` stands where DEST belongs")).hint(format!(
            "write SRC::{flags} to unpack it, or SRC:./{flags} for a DEST of that name"
        )));
    }
    if split.is_some() && source.uses(b"N") {
        return Err(Problem::new("`split` divides one source, and with %N each node has its own")
            .hint("leave out one of them"));
    }
    if split.is_some() && extract && !glob {
        return Err(Problem::new("`split` shares out whole archives, and SRC names only one")
            .hint("name several, as in DIR/*.tar"));
    }
    if mount && is_surely_glob {
        return Err(Problem::new("`mount` takes one image, and SRC is a glob")
            .hint("give each image an entry of its own"));
    }
    let inside = names_a_directory(dest) && !glob && !extract && !mount;
    let is_for_image = mount && (dest.is_empty() || dest == "." || names_a_directory(dest));
    let dest = match name.as_deref() {
        Some(name) if is_for_image => {
            tidy(Path::new(dest).join(Path::new(name).file_stem().unwrap_or(name)).as_os_str())
        }
        _ if !dest.is_empty() => tidy(dest),
        _ if glob || extract => Pattern::new("."),
        Some(name) => Pattern::new(name),
        None => return Err(misused("SRC has no last name to use as DEST")),
    };
    Ok(Stage {
        glob,
        extract,
        subdirs,
        nested,
        inside,
        cache,
        split,
        background,
        mount,
        optional,
        follow,
        warm,
        ..Stage::new(source, dest)
    })
}

fn stage_out(source: &OsStr, dest: &OsStr, flags: &OsStr, place: &Place) -> Result<StageOut> {
    // First, as the rest of a signed URL must not be shown as a flag.
    let url = Url::of(dest)?;
    let (mut merge, mut resume, mut live) = (false, false, false);
    for flag in flags.to_string_lossy().to_ascii_lowercase().split_terminator('+') {
        match flag {
            "merge" => merge = true,
            "resume" => (merge, resume) = (true, true),
            "live" => live = true,
            _ => {
                let cause =
                    format!("`{flag}` is not a flag: use merge, resume or live, joined by +");
                return Err(JobOption::StageOut.misused(&cause));
            }
        }
    }
    let (inside, dest) = match url {
        _ if is_url(source) => {
            return Err(JobOption::StageOut.misused("SRC is a path inside scratch, and no URL"));
        }
        Some(url) if !url.is_writable() => return Err(url_access::only_for_reading(&url)),
        Some(url) => (url.is_prefix, Pattern::new(url.to_string())),
        None => (names_a_directory(dest), place.absolute(dest)),
    };
    if is_recursive(source.as_ref()) {
        return Err(Problem::new(
            "** cannot pick results, as a glob's matches lose their directories",
        )
        .hint("name the directory itself, or write one * for each level"));
    }
    let source = tidy(source);
    Ok(StageOut {
        source,
        dest,
        merge,
        inside,
        of_step: false,
        resume,
        live,
        mount_point: None,
        settings: Default::default(),
    })
}

/// An entry for a message, without the secrets of its URL.
fn shown_entry(entry: &[u8]) -> OsString {
    str::from_utf8(entry)
        .map_or_else(|_| OsStr::from_bytes(entry).into(), |text| without_secrets(text).into())
}

/// A colon or comma in a query would make a DEST or a source of the rest, and messages would show that.
fn refuse_cut_query(option: JobOption, value: &OsStr) -> Result<()> {
    let fields: Vec<OsString> =
        entries(value.as_bytes(), false).into_iter().flat_map(fields).collect();
    let has_query = |field: &OsString| {
        Url::of(field).is_ok_and(|url| url.is_some_and(|url| url.query.is_some()))
    };
    let is_rest = |field: &OsString| field.as_bytes().iter().any(|byte| b"=&".contains(byte));
    let mut later =
        fields.iter().skip_while(|field| !has_query(field)).filter(|field| !is_url(field));
    match later.any(is_rest) {
        true => Err(Problem::new(format!(
            "--{}: the query of a URL holds a colon or a comma",
            option.name()
        ))
        .hint("write %3A and %2C there, or put a backslash before each")),
        false => Ok(()),
    }
}

impl Place {
    fn absolute(&self, path: &OsStr) -> Pattern {
        // No shell expands `~` in a directive, or after `=`.
        let (base, rest) = match (Path::new(path).strip_prefix("~"), &self.home) {
            (Ok(rest), Some(home)) => (home, rest),
            _ => (&self.work_dir, Path::new(path)),
        };
        tidy(Pattern::literal(base).as_path().join(rest).as_os_str())
    }
}

/// Whether the path is written as only a directory's can be.
pub fn names_a_directory(path: &OsStr) -> bool {
    path.as_bytes().ends_with(b"/") || path.as_bytes().ends_with(b"/.")
}

/// Going by its text alone, as a look at a volume could hang the client.
fn may_be_a_file(path: &OsStr) -> bool {
    !names_a_directory(path) && Path::new(path).file_name().is_some()
}

/// Drops `//`, `/./` and a trailing `/`, so that repeats compare equal.
fn tidy(path: &OsStr) -> Pattern {
    Pattern::new(Path::new(path).components().collect::<PathBuf>())
}
