//! Turns a submission into launches: first the job itself, then each command of its script.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use nix::unistd::{User, getuid};

use super::command_line::{Component, components, request};
use super::launch::{Launch, RunContext};
use super::resolve::MountView;
use super::shell::{self, ARGUMENTS, Command, ShellVariables};
use super::site::Site;
use super::submission::{BatchScript, add_pyxis_variables, batch_script, typed};
use super::text::{absolute, among, last_name};
use super::uses::{self, CACHE_VARIABLES, PathOrigin, PathUse, Purpose};
use super::{directives, environment};
use sstage_base::message::{Problem, Result, shown};
use sstage_site::submission::{Client, ClientOptions, PYXIS_OPTIONS, Submission, Word};

/// How deep `bash -c` is followed.
const MAX_DEPTH: usize = 4;

pub struct SubmittedJob<'a> {
    pub submission: &'a Submission,
    pub site: &'a Site<'a>,
    pub script: Option<BatchScript>,
    pub launches: Vec<Launch>,
    /// Links that the script makes, so that paths through them lead elsewhere than they do now.
    links: HashSet<PathBuf>,
    /// What its script or command starts with.
    variables: ShellVariables,
}

/// The shell that runs a command.
#[derive(Clone, Copy)]
struct Shell<'a> {
    context: &'a RunContext,
    /// For `bash -c`, the line of the script that starts it.
    line: Option<usize>,
    is_conditional: bool,
    depth: usize,
}

impl<'a> SubmittedJob<'a> {
    /// Starts with one launch, for the job itself.
    pub fn new(submission: &'a Submission, site: &'a Site<'a>) -> Self {
        // The client could read the script, so an error only means that we have the wrong path.
        let script = batch_script(submission).ok().flatten();
        let variables = environment::of_job(submission, site.config);
        let mut job = Self {
            submission,
            site,
            script,
            launches: Vec::new(),
            links: HashSet::new(),
            variables,
        };
        let mut options = submission.options.clone();
        add_pyxis_variables(&mut options, |name| job.variables.exported(name).cloned());
        if submission.component > 0 && submission.client == Client::Sbatch {
            // Only the first component runs the script, with its log and its container.
            options.0.retain(|(name, _)| name != "error" && !PYXIS_OPTIONS.contains(&&**name));
            options.push("output", "none");
        }
        let mut launch = Launch::of_client(
            submission.client,
            options,
            submission.request.clone(),
            &submission.dir,
            site,
        );
        let typed = typed(submission);
        launch.typed = typed.options;
        match submission.client {
            Client::Srun => launch.command = typed.command,
            Client::Salloc => launch.image_may_follow = true,
            Client::Sbatch => {
                let text = job.script.as_ref().map(|script| String::from_utf8_lossy(&script.text));
                launch.image_may_follow = text.as_ref().is_none_or(|text| {
                    text.lines().any(|line| {
                        !line.starts_with('#')
                            && ["srun", "source"].iter().any(|word| line.contains(word))
                    }) && ["container-im", "container-name", "PYXIS_", "source"]
                        .iter()
                        .any(|word| text.contains(word))
                });
                launch.directives =
                    text.map_or(Vec::new(), |text| directives::read(text.as_bytes()));
                launch.directives.retain(|directive| directive.component == submission.component);
            }
        }
        job.add_client(&mut launch, &submission.dir);
        let context = launch.context();
        if !submission.is_step() {
            job.add_caches(&mut launch, &context, |name| job.variables.exported(name));
        }
        job.add_command(launch, &context);
        job
    }

    /// Adds the commands of the batch script, or of the `bash -c` that srun runs.
    pub fn read_script(&mut self) -> Result<()> {
        let top = &self.launches[0];
        let inline = uses::shell_text(uses::unwrapped(&top.command));
        let (text, arguments) = match (&self.script, inline) {
            _ if self.submission.component > 0 && inline.is_none() => return Ok(()),
            (Some(script), _) => (script.text.clone(), script.arguments.clone()),
            (None, Some((text, arguments))) => (text.into(), arguments.into()),
            (None, None) => return Ok(()),
        };
        let shell = Shell { context: &top.context(), line: None, is_conditional: false, depth: 0 };
        let mut variables = std::mem::take(&mut self.variables);
        self.add_text(&text, &arguments, &mut variables, shell).map_err(|why| {
            Problem::new(format!("{} was not checked, as {why}", self.script_name()))
        })
    }

    pub fn script_name(&self) -> String {
        self.script
            .as_ref()
            .map_or("the shell text".into(), |script| shown(&script.name).to_string())
    }

    /// Adds all the commands of a shell's text, or none.
    fn add_text(
        &mut self,
        text: &[u8],
        arguments: &[Word],
        variables: &mut ShellVariables,
        shell: Shell,
    ) -> Result<()> {
        variables.set(ARGUMENTS, arguments.into(), None);
        variables.set("PWD", vec![shell.context.dir.clone()], None);
        let launches = self.launches.len();
        shell::follow(text, variables, self.site, &mut |command| self.add(command, shell))
            .inspect_err(|_| self.launches.truncate(launches))
    }

    /// Adds one command, and each step that it starts.
    fn add(&mut self, command: Command, shell: Shell) {
        let Command { variables, .. } = command;
        let words = uses::unwrapped(command.words);
        let here = RunContext {
            dir: variables.value("PWD").clone(),
            view: shell.context.view.clone(),
            ..*shell.context
        };
        let line = shell.line.or(Some(command.line));
        let is_conditional = command.is_conditional || shell.is_conditional;
        let (command, redirects) = (words.into(), command.redirects);
        let mut launch = Launch {
            line,
            is_conditional,
            command,
            redirects: redirects.into(),
            dir: here.dir.clone(),
            ..Launch::default()
        };
        redirects.iter().for_each(|path| self.add_use(&mut launch, &here, PathUse::redirect(path)));
        self.add_start(launch, &here, variables, shell.depth);
        if words.first().and_then(|name| Client::named(name)) != Some(Client::Srun) {
            return;
        }
        for typed in components(Client::Srun, &words[1..]) {
            let step = self.step(&typed, variables, &here);
            let mut step = Launch {
                line,
                is_conditional,
                // An unknown word where the command belongs may hold more options.
                image_may_follow: typed.has_unknown_options
                    || typed.command.first().is_none_or(|word| !word.is_known()),
                typed: typed.options,
                command: typed.command,
                ..step
            };
            self.add_client(&mut step, &here.dir);
            let context = step.context();
            self.add_start(step, &context, variables, shell.depth);
        }
    }

    /// Adds a launch of the script's, and then the commands of its `bash -c`.
    fn add_start(
        &mut self,
        mut launch: Launch,
        context: &RunContext,
        variables: &mut ShellVariables,
        depth: usize,
    ) {
        let words = uses::unwrapped(&launch.command);
        let inline = uses::shell_text(words).filter(|_| depth < MAX_DEPTH);
        let inline = inline.map(|(text, arguments)| (text.to_owned(), arguments.to_vec()));
        let may_cache = |name: &Word| {
            name.is_known() && !among(last_name(name), "srun cd : echo mkdir set [ test")
        };
        if !launch.is_conditional && words.first().is_some_and(may_cache) {
            self.add_caches(&mut launch, context, |name| variables.exported_by_script(name));
        }
        let Launch { line, is_conditional, .. } = launch;
        let index = self.launches.len();
        self.add_command(launch, context);
        if let Some((text, arguments)) = inline {
            let shell = Shell { context, line, is_conditional, depth: depth + 1 };
            let mark = variables.mark();
            variables.start_child();
            // A text that is past a limit goes unchecked, but the script around it does not.
            let _ = self.add_text(text.as_bytes(), &arguments, variables, shell);
            variables.undo(mark);
            self.launches[index].is_text_read = self.launches.len() > index + 1;
        }
    }

    /// An srun in the script. It inherits the job's pyxis options.
    fn step(&self, step: &Component, variables: &ShellVariables, here: &RunContext) -> Launch {
        let typed = &step.options;
        let mut options = self.submission.options.clone();
        options.0.retain(|(name, _)| name == "job-name" || PYXIS_OPTIONS.contains(&&**name));
        options.0.extend(typed.0.clone());
        add_pyxis_variables(&mut options, |name| {
            variables.exported(name).filter(|value| *value != Word::UNKNOWN).cloned()
        });
        let is_hidden = |name| {
            !options.has(name)
                && variables.is_exported(&sstage_site::container::pyxis_variable(name))
        };
        if is_hidden("container-mounts")
            || step.has_unknown_options && !typed.has("container-mounts")
        {
            options.push("container-mounts", Word::UNKNOWN);
        }
        let dir = if matches!(here.view, MountView::Host) { &here.dir } else { Word::UNKNOWN };
        let known =
            ClientOptions(typed.0.iter().filter(|(_, value)| value.is_known()).cloned().collect());
        let start = absolute(dir, typed.get("chdir").unwrap_or_default());
        let request = request(&known, &start, self.submission.variable("HOME")).unwrap_or_default();
        Launch::of_client(Client::Srun, options, request, dir, self.site)
    }

    /// Adds the paths that a client's options name.
    fn add_client(&self, launch: &mut Launch, cwd: &Word) {
        let host = RunContext::host(&launch.dir);
        let mut found = launch.host_uses(cwd, "%u");
        if found.iter().any(|used| used.path.contains("%u"))
            && let Ok(Some(user)) = User::from_uid(getuid())
        {
            found = launch.host_uses(cwd, &user.name);
        }
        found.into_iter().for_each(|used| self.add_use(launch, &host, used));
        if let Some(dir) =
            launch.options.get("container-workdir").filter(|_| launch.has_container())
        {
            let (context, used) = (
                launch.context(),
                PathUse::likely(Purpose::Read, PathOrigin::ContainerWorkdir, dir.clone()),
            );
            self.add_use(launch, &context, used);
        }
    }

    fn add_caches<'v>(
        &self,
        launch: &mut Launch,
        context: &RunContext,
        value: impl Fn(&str) -> Option<&'v Word>,
    ) {
        for name in CACHE_VARIABLES {
            if let Some(path) = value(name).filter(|path| path.starts_with('/')) {
                self.add_use(
                    launch,
                    context,
                    PathUse::likely(Purpose::Cache, PathOrigin::Variable(name), path.clone()),
                );
            }
        }
    }

    /// Adds the launch, with the paths of its command.
    fn add_command(&mut self, mut launch: Launch, context: &RunContext) {
        let command = std::mem::take(&mut launch.command);
        let words = uses::unwrapped(&command);
        let holder = if launch.client.is_some() { &launch } else { &self.launches[0] };
        let is_offered = self.site.config.containers.offer_mounts;
        let inside =
            is_offered.then(|| holder.through_apptainer(words, &context.dir, self.site)).flatten();
        let (words, context) =
            inside.as_ref().map_or((words, context), |(words, context)| (words, context));
        // With `--multi-prog` the command names a file of commands.
        if !launch.is_conditional
            && uses::shell_text(words).is_none()
            && !launch.options.has("multi-prog")
        {
            let is_inside = matches!(context.view, MountView::Container(_));
            let mut found = uses::of_command(words);
            // Any program may start Apptainer, which gets the mounts that we offer.
            found.retain(|used| {
                is_inside
                    || used.purpose != Purpose::Read && !(is_offered && holder.remaps(&used.path))
            });
            for used in found {
                self.add_use(&mut launch, context, used);
            }
        }
        if let [program, .., link] = words
            && last_name(program) == "ln"
        {
            self.links.insert(absolute(&context.dir, link).as_str().into());
        }
        let is_in_container = !matches!(context.view, MountView::Host);
        self.launches.push(Launch { command, is_in_container, ..launch });
    }

    fn add_use(&self, launch: &mut Launch, context: &RunContext, used: PathUse) {
        let path = absolute(&context.dir, &used.path);
        if !launch.is_conditional
            && !Path::new(&path).ancestors().any(|above| self.links.contains(above))
        {
            launch.uses.push(context.resolve(used, self.site));
        }
    }
}
