//! Turns a store's keys into a tree. A key is any text, so each is checked as a path.

use std::collections::HashMap;
use std::path::Path;

use nix::errno::Errno;

use super::pattern::Pattern;
use crate::copy::control::Meter;
use crate::copy::{Options, Source};
use crate::objects::{Object, Store};
use sstage_base::message::{Problem, ProblemKind, Result, shown};
use sstage_base::ranges::Ranges;
use sstage_base::url::Scheme;

/// A file, or with no object a directory. A directory comes before what it holds.
pub struct Selected {
    /// Below the destination name; empty for the top.
    pub path: String,
    pub object: Option<Object>,
}

/// What a URL names.
pub enum Located {
    Object(Object),
    Prefix,
}

fn missing(store: &Store) -> Problem {
    let url = store.url();
    let (what, fix) = match url.scheme {
        Scheme::Http => ("file", "check the URL; a web server's directories cannot be listed"),
        _ if url.is_prefix => ("prefix", "check the URL; the name of an object has no final slash"),
        _ => (
            "object or prefix",
            "check the URL; capitals count, and a prefix must end where a slash does",
        ),
    };
    Problem::new(format!("cannot read {}: there is no such {what}", shown(&url.to_string())))
        .hint(fix)
        .errno(Errno::ENOENT)
}

/// Whether `each` finds anything. It is stopped at the first.
fn finds_any(each: impl FnOnce(&dyn Fn() -> Result<()>) -> Result<()>) -> Result<bool> {
    match each(&|| Err(Problem::new("found").of_kind(ProblemKind::Interrupted))) {
        Err(problem) if problem.has_kind(ProblemKind::Interrupted) => Ok(true),
        ended => ended.map(|()| false),
    }
}

/// Fails with `ENOENT` if nothing is there, or matches. A glob counts as a prefix.
pub fn locate(store: &Store, is_glob: bool) -> Result<(Located, Option<Problem>)> {
    let url = store.url();
    if is_glob {
        let mut pattern = pattern_of(store)?;
        let found = finds_any(|found| {
            store.list(&pattern.prefix.clone(), |object| {
                pattern.split(&object.key).map_or(Ok(()), |_| found())
            })
        })?;
        return if found { Ok((Located::Prefix, None)) } else { Err(no_match(store)) };
    }
    let is_web = url.scheme == Scheme::Http;
    let (head, list) =
        (|| store.head(&url.key), || finds_any(|found| store.list(&url.key, |_| found())));
    let (object, has_more) = match (is_web, url.is_prefix) {
        (true, _) => (head(), Ok(false)),
        (_, true) => (Ok(None), list()),
        // Both are asked at once, so that a server which is down is not waited for twice.
        _ => std::thread::scope(|scope| {
            let asking = std::thread::Builder::new().spawn_scoped(scope, head);
            let has_more = list();
            (asking.ok().and_then(|asking| asking.join().ok()).unwrap_or_else(head), has_more)
        }),
    };
    match (object, has_more) {
        // Some tools mark a folder with an empty object of its name.
        (Ok(Some(object)), Ok(true)) if object.size == 0 => Ok((Located::Prefix, None)),
        (Ok(Some(object)), _) if object.is_folder => Ok((Located::Prefix, None)),
        (Ok(Some(object)), has_more) => {
            let cause = format!(
                "{} is an object and also a prefix, and the object was taken",
                shown(&url.to_string())
            );
            let warning = Problem::new(cause).hint("end the URL with a slash for the prefix");
            Ok((Located::Object(object), Some(warning).filter(|_| has_more == Ok(true))))
        }
        (_, Ok(true)) => Ok((Located::Prefix, None)),
        (Ok(None), Ok(false)) if url.key.is_empty() && !is_web => Ok((Located::Prefix, None)),
        (Ok(None), Ok(false)) => Err(missing(store)),
        (Err(problem), _) | (_, Err(problem)) => Err(problem),
    }
}

fn in_pattern(store: &Store, problem: Problem) -> Problem {
    problem.within(format_args!("the pattern {}", shown(&store.url().to_string())))
}

fn pattern_of(store: &Store) -> Result<Pattern> {
    Pattern::of(&store.url().key).map_err(|problem| in_pattern(store, problem))
}

fn no_match(store: &Store) -> Problem {
    let problem = Problem::new("nothing matches it")
        .hint("only ** matches a slash, and a name's leading dot must be written out");
    in_pattern(store, problem.errno(Errno::ENOENT))
}

/// Shows `visit` all that a copy of `source` makes. With `extract`, those are the archives.
pub fn each(
    source: &Source,
    store: &Store,
    options: &Options,
    meter: &Meter,
    mut visit: impl FnMut(Selected) -> Result<()>,
) -> Result<()> {
    let url = store.url();
    if source.glob {
        return each_match(source, store, options, visit);
    }
    if !(url.is_prefix && options.may_be_missing) {
        let (located, warning) = locate(store, false)?;
        warning.into_iter().for_each(|warning| meter.warn(warning));
        match located {
            Located::Object(object) => {
                return visit(Selected { path: String::new(), object: Some(object) });
            }
            Located::Prefix if source.extract => return Err(no_archive(store, &url.key)),
            Located::Prefix => {}
        }
    }
    visit(Selected { path: String::new(), object: None })?;
    let mut tree = Tree::new(store, options, visit);
    store.list(&url.key, |object| {
        let rest = object.key.strip_prefix(&url.key).unwrap_or_default();
        // A second slash stays, so that `set//a` is refused and not taken for `set/a`.
        tree.add(rest.strip_prefix('/').unwrap_or(rest).to_owned(), object)
    })?;
    tree.finish()
}

fn no_archive(store: &Store, key: &str) -> Problem {
    Problem::new(format!(
        "cannot unpack {}: it is a prefix, and no archive",
        shown(&store.url().with_key(key))
    ))
    .hint("name the archives, as in PREFIX/*.tar")
}

fn each_match(
    source: &Source,
    store: &Store,
    options: &Options,
    visit: impl FnMut(Selected) -> Result<()>,
) -> Result<()> {
    let (mut pattern, mut tree) = (pattern_of(store)?, Tree::new(store, options, visit));
    let mut matches: HashMap<String, String> = HashMap::new();
    store.list(&pattern.prefix.clone(), |object| {
        let Some((whole, path)) = pattern.split(&object.key) else { return Ok(()) };
        let name = whole.rsplit('/').next().unwrap_or(whole);
        // Millions of matches need not be remembered then.
        if !pattern.may_clash() {
            matches.clear();
        }
        let first = matches.entry(name.into()).or_insert_with(|| whole.into());
        if options.share.as_ref().is_some_and(|share| !share.has_match(Path::new(whole))) {
            Ok(())
        } else if source.extract && (whole != object.key || object.is_folder) {
            Err(no_archive(store, whole))
        } else if source.extract {
            (tree.visit)(Selected { path: path.into(), object: Some(object) })
        } else if first != whole {
            let [first, second] = [first.as_str(), whole].map(|key| store.url().with_key(key));
            Err(Problem::new(format!(
                "{} and {} would both be copied to one name",
                shown(&first),
                shown(&second)
            ))
            .hint("match their parent prefixes instead, or give each its own DEST"))
        } else {
            tree.add(path.to_owned(), object)
        }
    })?;
    pattern.ranges.iter().try_for_each(Ranges::require_all).map_err(|it| in_pattern(store, it))?;
    if matches.is_empty() { Err(no_match(store)) } else { tree.finish() }
}

/// Takes keys as they are listed, which is mostly in the order of their bytes.
struct Tree<'a, V> {
    store: &'a Store,
    options: &'a Options,
    visit: V,
    /// Each directory so far, with whether it is wanted.
    dirs: HashMap<String, bool>,
    /// Files whose path a later key may still continue with a slash. Each begins with the one before.
    unsure: Vec<(String, Object)>,
}

impl<'a, V: FnMut(Selected) -> Result<()>> Tree<'a, V> {
    fn new(store: &'a Store, options: &'a Options, visit: V) -> Self {
        let (dirs, unsure) = Default::default();
        Self { store, options, visit, dirs, unsure }
    }

    fn refuse(&self, key: &str, why: &str) -> Problem {
        Problem::new(format!("cannot copy {}: {why}", shown(&self.store.url().with_key(key))))
            .hint("rename that object, or name only what lies beside it")
    }

    fn add(&mut self, path: String, object: Object) -> Result<()> {
        if path.is_empty() {
            return Ok(());
        } else if path.split('/').any(|name| ["", ".", ".."].contains(&name) || name.contains('\0'))
        {
            return Err(self.refuse(
                &object.key,
                "its key is no path, as it has a doubled slash, `.` or `..`",
            ));
        }
        while let Some((earlier, file)) = self.unsure.pop() {
            match path.strip_prefix(&earlier) {
                Some(rest) if rest.starts_with('/') || (rest.is_empty() && object.is_folder) => {
                    self.take_for_marker(&earlier, &file)?;
                }
                Some(_) => {
                    self.unsure.push((earlier, file));
                    break;
                }
                None => self.file(earlier, file)?,
            }
        }
        let slashes = path.match_indices('/').map(|(at, _)| at);
        for end in slashes.chain(object.is_folder.then_some(path.len())) {
            if !self.dir(&path[..end])? {
                return Ok(());
            }
        }
        if !object.is_folder {
            self.unsure.push((path, object));
        }
        Ok(())
    }

    /// For an object whose path is a directory's too. An empty one only marks that.
    fn take_for_marker(&self, path: &str, file: &Object) -> Result<()> {
        if file.size == 0 || self.options.exclude.matches(path.as_ref(), true) {
            return Ok(());
        }
        let why = "it is an object and also a prefix, and a file cannot be a directory too";
        Err(self.refuse(&file.key, why))
    }

    /// Says whether it is wanted.
    fn dir(&mut self, path: &str) -> Result<bool> {
        if let Some(is_wanted) = self.dirs.get(path) {
            return Ok(*is_wanted);
        }
        let is_wanted = !self.options.exclude.matches(path.as_ref(), true);
        self.dirs.insert(path.into(), is_wanted);
        if is_wanted {
            (self.visit)(Selected { path: path.into(), object: None })?;
        }
        Ok(is_wanted)
    }

    fn file(&mut self, path: String, object: Object) -> Result<()> {
        // Some stores list a folder's keys before the object of its name.
        if self.dirs.contains_key(&path) {
            return self.take_for_marker(&path, &object);
        }
        let Options { exclude, share, .. } = self.options;
        if exclude.matches(path.as_ref(), false)
            || share.as_ref().is_some_and(|share| !share.has_file(|| path.clone().into()))
        {
            return Ok(());
        }
        (self.visit)(Selected { path, object: Some(object) })
    }

    fn finish(mut self) -> Result<()> {
        std::mem::take(&mut self.unsure)
            .into_iter()
            .try_for_each(|(path, object)| self.file(path, object))
    }
}
