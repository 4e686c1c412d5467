//! One start of a program, with every path that it uses resolved on the host.

use std::path::Path;
use std::rc::Rc;

use super::directives::Directive;
use super::mount_list::{Bind, MountList};
use super::resolve::{Container, HostPath, MountView, ResolvedPath};
use super::site::Site;
use super::text::{absolute, among, last_name};
use super::uses::{PathOrigin, PathUse, Purpose, unwrapped};
use sstage_site::request::{Pattern, Request};
use sstage_site::submission::{Client, ClientOptions, Word};

const APPTAINERS: &str = "apptainer singularity";
/// Apptainer's options that take no value and bind nothing.
const PLAIN_APPTAINER_OPTIONS: &str = "--cleanenv --contain --containall --fakeroot --no-home --nv \
    --rocm --userns --writable-tmpfs -C -c -e -u";

/// The job itself, or one command of its script.
#[derive(Clone, Debug, Default)]
pub struct Launch {
    /// Its line, if it was read from a script.
    pub line: Option<usize>,
    pub is_conditional: bool,
    /// `None` for a plain command.
    pub client: Option<Client>,
    /// The options in effect, from any source.
    pub options: ClientOptions,
    /// The options on its command line, repeats included.
    pub typed: ClientOptions,
    pub directives: Vec<Directive>,
    pub request: Request,
    /// Its working directory on the host.
    pub dir: Word,
    pub mounts: MountList,
    /// Whether a step, or a part that we cannot read, may bring the image that it lacks.
    pub image_may_follow: bool,
    pub command: Vec<Word>,
    /// The files that its output is sent to.
    pub redirects: Vec<Word>,
    pub is_in_container: bool,
    /// Its command is `bash -c`, and the commands of that text are the next launches.
    pub is_text_read: bool,
    pub uses: Vec<ResolvedUse>,
}

#[derive(Clone, Debug)]
pub struct ResolvedUse {
    pub used: PathUse,
    pub resolved: ResolvedPath,
}

/// Where a command runs.
#[derive(Clone, Debug)]
pub struct RunContext {
    pub view: MountView,
    pub dir: Word,
    /// A named container may be running already, with other mounts.
    pub is_sure: bool,
}

impl RunContext {
    pub fn host(dir: &Word) -> Self {
        Self { view: MountView::Host, dir: dir.clone(), is_sure: true }
    }

    pub fn resolve(&self, mut used: PathUse, site: &Site) -> ResolvedUse {
        used.is_sure &= self.is_sure;
        ResolvedUse { resolved: self.view.locate(&absolute(&self.dir, &used.path), site), used }
    }
}

impl Launch {
    pub fn of_client(
        client: Client,
        options: ClientOptions,
        request: Request,
        dir: &Word,
        site: &Site,
    ) -> Self {
        let dir = absolute(dir, options.get("chdir").unwrap_or_default());
        let mounts = options.get("container-mounts").map(|list| MountList::read(list, &dir, site));
        Self {
            client: Some(client),
            mounts: mounts.unwrap_or_default(),
            options,
            request,
            dir,
            ..Self::default()
        }
    }

    /// Whether one of its mounts would put something else at `path`, in a container that gets them.
    pub fn remaps(&self, path: &str) -> bool {
        self.mounts.binds.iter().any(|bind| {
            Path::new(path).starts_with(&bind.entry.target)
                && bind.entry.path() != Some(&bind.entry.target)
        })
    }

    pub fn has_container(&self) -> bool {
        self.options.has("container-image") || self.options.has("container-name")
    }

    /// Slurm's own `--container`, and the environment files of some sites, bring an image and mounts.
    pub fn has_other_container(&self) -> bool {
        let directives = self.directives.iter().map(|directive| &directive.options);
        let mut given = [&self.options, &self.typed].into_iter().chain(directives);
        given.any(|options| options.has("container") || options.has("environment"))
    }

    /// Whether pyxis is sure to make a container from its image and mounts before any command runs.
    pub fn starts_fresh_container(&self) -> bool {
        let is_new =
            self.options.get("container-name").is_none_or(|name| name.ends_with(":create"));
        self.options.has("container-image") && is_new && self.client != Some(Client::Salloc)
    }

    /// The squash file that `--container-image` names, if it names one.
    pub fn image_file(&self) -> Option<Word> {
        let image =
            self.options.get("container-image").filter(|image| image.starts_with(['/', '.']))?;
        Some(absolute(&self.dir, image)).filter(|path| path.starts_with('/'))
    }

    pub fn starts_apptainer(&self) -> bool {
        matches!(unwrapped(&self.command), [program, verb, ..]
            if among(last_name(program), APPTAINERS) && among(verb, "exec run shell"))
    }

    /// The paths that it uses for one of these purposes, and where on the host they are.
    pub fn host_paths(&self, purposes: &[Purpose]) -> impl Iterator<Item = (&PathUse, &HostPath)> {
        self.uses.iter().filter_map(|ResolvedUse { used, resolved }| match resolved {
            ResolvedPath::Host(host) if purposes.contains(&used.purpose) => Some((used, host)),
            _ => None,
        })
    }

    /// Where a client's command or script runs.
    pub fn context(&self) -> RunContext {
        let options = &self.options;
        let has_other_mounts = self.has_other_container();
        if !self.has_container() && !has_other_mounts {
            return RunContext::host(&self.dir);
        }
        let is_described = options.has("container-image") || options.has("container-mounts");
        let attaches = options.get("container-name").is_some_and(|name| name.ends_with(":exec"));
        let is_known = is_described && !attaches && !has_other_mounts;
        let dir = options.get("container-workdir").filter(|dir| dir.starts_with('/'));
        RunContext {
            view: self.container_view(is_known, &[]),
            dir: dir.unwrap_or(Word::UNKNOWN).clone(),
            is_sure: self.starts_fresh_container(),
        }
    }

    /// Its container's mounts, which follow those that the runtime makes `first`.
    fn container_view(&self, is_known: bool, first: &[Bind]) -> MountView {
        let MountList { binds, faults, is_open } = &self.mounts;
        if !is_known || *is_open || !faults.is_empty() {
            return MountView::Unknown;
        }
        MountView::Container(Rc::new(Container {
            binds: [first, binds].concat(),
            list: self.options.get("container-mounts").cloned(),
            may_have_home: !self.options.has("no-container-mount-home"),
        }))
    }

    /// The command inside a plain `apptainer exec IMAGE ...`, which gets this launch's mounts.
    pub fn through_apptainer<'a>(
        &self,
        words: &'a [Word],
        dir: &Word,
        site: &Site,
    ) -> Option<(&'a [Word], RunContext)> {
        let [program, verb, rest @ ..] = words else { return None };
        let options = rest.iter().take_while(|word| among(word, PLAIN_APPTAINER_OPTIONS)).count();
        let [image, command @ ..] = &rest[options..] else { return None };
        let is_plain = among(last_name(program), APPTAINERS)
            && verb == "exec"
            && !image.starts_with('-')
            && !image.starts_unknown();
        let working_dir = MountList::read(dir, dir, site).binds;
        let view = self.container_view(self.options.has("container-mounts"), &working_dir);
        // apptainer.conf, which we have not read, may bind more.
        is_plain
            .then(|| (unwrapped(command), RunContext { view, dir: dir.clone(), is_sure: false }))
    }

    /// What its options write on the host. `cwd` is where the client itself runs.
    pub fn host_uses(&self, cwd: &Word, user: &str) -> Vec<PathUse> {
        // With `--chdir`, a relative path of srun's or pyxis's may start at either directory.
        let start = if Path::new(cwd) == Path::new(&self.dir) { cwd } else { Word::UNKNOWN };
        let mut uses = self.logs(start, user);
        let save = self.options.get("container-save").filter(|_| self.has_container());
        uses.extend(save.map(|path| {
            PathUse::sure(Purpose::Result, PathOrigin::ContainerSave, absolute(start, path))
        }));
        let text = |pattern: &Pattern| self.fill(&pattern.as_path().to_string_lossy(), user);
        for out in
            self.request.out.iter().filter(|out| !sstage_base::url::is_url(out.dest.as_path()))
        {
            let origin = PathOrigin::StageOut(out.source.as_path().into());
            uses.push(PathUse::sure(Purpose::Result, origin, text(&out.dest)));
        }
        uses.extend(self.request.prune.iter().map(|prune| {
            PathUse::sure(Purpose::Write, PathOrigin::PruneCheckpoints, text(&prune.dir))
        }));
        uses
    }

    fn logs(&self, start: &Word, user: &str) -> Vec<PathUse> {
        let is_batch = self.client == Some(Client::Sbatch);
        let mut logs = Vec::new();
        for (name, origin) in [("output", PathOrigin::Output), ("error", PathOrigin::Error)] {
            let default = (is_batch && name == "output" && self.options.has("chdir"))
                .then_some("slurm-%j.out");
            let Some(value) = self.options.get(name).map(Word::as_str).or(default) else {
                continue;
            };
            let lower = value.to_lowercase();
            let is_mode =
                lower.starts_with("all") || value.starts_with('-') || value.parse::<u32>().is_ok();
            if lower == "none" || value.is_empty() || !is_batch && is_mode {
                continue;
            }
            let path = absolute(if is_batch { &self.dir } else { start }, &self.fill(value, user));
            logs.push(PathUse::sure(Purpose::Log, origin, path));
        }
        logs
    }

    /// Fills in the patterns that are known before the job exists.
    fn fill(&self, pattern: &str, user: &str) -> Word {
        // A backslash turns Slurm's patterns off.
        if pattern.contains('\\') {
            return pattern.replace('\\', "").into();
        }
        let name = self.options.get("job-name").map_or("%x", Word::as_str);
        Word::lossy(Pattern::new(pattern).expand_before_job(user, name))
    }
}
