//! What is known when a job or a step is submitted. The plugin hands it to the checks as JSON.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::options::{Client, Component, Options, PYXIS_OPTIONS, components};
use super::text::{UNKNOWN, absolute, last_name};
use super::{directives, script};
use sstage_base::message::{Context, Problem, Result, shown};
use sstage_base::stored::Format;
use sstage_site::container::pyxis_variable;
use sstage_site::request::Request;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Submission {
    pub client: Client,
    /// The command line, without the client's name.
    pub arguments: Vec<String>,
    /// Where in it the client found the command or the script.
    pub command_at: Option<usize>,
    /// Which part of a heterogeneous job this is.
    pub component: usize,
    /// The values that count, whether from the command line, a directive or a variable.
    pub options: Options,
    /// The file on standard input, from which sbatch may have read the script.
    pub input: Option<String>,
    pub dir: String,
    pub environment: BTreeMap<String, String>,
    pub request: Request,
    /// For a step, what its job asked for.
    pub job_request: Request,
    /// Such as `(24, 11)`.
    pub slurm_release: Option<(u32, u32)>,
}

impl Format for Submission {
    const NAME: &str = "description of the submission";
    const VERSION: u32 = 1;
}

pub struct Script {
    pub name: String,
    pub text: Vec<u8>,
    pub arguments: Vec<String>,
}

impl Submission {
    /// One made by this process, before its options are known.
    pub fn here(client: Client, arguments: Vec<String>) -> Self {
        let text = |text: &std::ffi::OsStr| text.to_string_lossy().into_owned();
        Self {
            client,
            arguments,
            command_at: None,
            component: 0,
            options: Options::default(),
            input: std::fs::read_link("/proc/self/fd/0").ok().map(|file| text(file.as_ref())),
            dir: std::env::current_dir().map_or(UNKNOWN.into(), |dir| text(dir.as_ref())),
            environment: std::env::vars_os()
                .map(|(name, value)| (text(&name), text(&value)))
                .collect(),
            request: Request::default(),
            job_request: Request::default(),
            slurm_release: None,
        }
    }

    /// Works out each component's options as the client would, without running the client.
    pub fn read_options(mut self) -> Result<Vec<Self>> {
        let typed = components(self.client, &self.arguments);
        self.options = typed[0].options.clone();
        let script = self.script()?;
        script
            .iter()
            .filter(|_| !self.options.has("wrap"))
            .try_for_each(Script::refuse_as_sbatch_would)?;
        let default_name = match &script {
            Some(script) => Some(last_name(&script.name).trim_start_matches("--")),
            None => typed[0].command.first().map(|program| last_name(program)),
        };
        let directives =
            script.as_ref().map_or(Vec::new(), |script| directives::read(&script.text));
        let count = typed.len().max(directives.last().map_or(0, |last| last.component + 1));
        let read = |component: usize| {
            let mut options = Options::default();
            options.push("chdir", &self.dir);
            default_name.inspect(|name| options.push("job-name", name));
            let own = directives.iter().filter(|directive| directive.component == component);
            options.0.extend(own.flat_map(|directive| directive.options.0.clone()));
            for (variable, name) in self.client.option_variables() {
                self.variable(variable).inspect(|value| options.push(name, value));
            }
            options
                .0
                .extend(typed.get(component).into_iter().flat_map(|typed| typed.options.0.clone()));
            let dir = absolute(&self.dir, options.get("chdir").unwrap_or_default());
            let request = options.request(&dir, self.variable("HOME"))?;
            Ok(Self { component, options, request, ..self.clone() })
        };
        (0..count).map(read).collect()
    }

    pub fn variable(&self, name: &str) -> Option<&str> {
        self.environment.get(name).map(String::as_str)
    }

    pub fn is_step(&self) -> bool {
        self.client == Client::Srun && self.variable("SLURM_JOB_ID").is_some()
    }

    /// This component as it stands on the command line.
    pub(super) fn typed(&self) -> Component {
        let all = components(self.client, &self.arguments);
        // srun visits a component once for each of its groups, so the count is no guide then.
        let is_placed = all.len() == 1 || !all.iter().any(|typed| typed.options.has("het-group"));
        let command = match self.command_at {
            Some(at) => self.arguments.get(at..).unwrap_or_default().into(),
            None if self.client == Client::Srun => all
                .get(self.component)
                .filter(|_| is_placed)
                .map_or(Vec::new(), |typed| typed.command.clone()),
            None => all.last().map_or(Vec::new(), |last| last.command.clone()),
        };
        Component {
            options: all.get(self.component).map(|typed| typed.options.clone()).unwrap_or_default(),
            command,
        }
    }

    /// The batch script, up to one byte past the limit. `None` if it came through a pipe.
    pub(super) fn script(&self) -> Result<Option<Script>> {
        if self.client != Client::Sbatch {
            return Ok(None);
        }
        if let Some(text) = self.options.get("wrap") {
            return Ok(Some(Script {
                name: "--wrap".into(),
                text: text.into(),
                arguments: Vec::new(),
            }));
        }
        let mut arguments = self.typed().command;
        let named = (!arguments.is_empty()).then(|| arguments.remove(0));
        let redirected =
            self.input.clone().filter(|file| file.starts_with('/') && Path::new(file).is_file());
        let Some(name) = named.or(redirected) else { return Ok(None) };
        let path = absolute(&self.dir, &name);
        let about = std::fs::metadata(&path).on("read", &name)?;
        if !about.is_file() && !about.is_dir() {
            return Ok(None);
        }
        let mut text = Vec::new();
        File::open(path)
            .and_then(|file| file.take(script::MAX_BYTES as u64 + 1).read_to_end(&mut text))
            .on("read", &name)?;
        Ok(Some(Script { name, text, arguments }))
    }
}

impl Script {
    fn refuse_as_sbatch_would(&self) -> Result<()> {
        let name = shown(&self.name);
        let (fault, fix) = if self.text.contains(&0) {
            ("holds NUL bytes", "save it as UTF-8 text".into())
        } else if self.text.starts_with("\u{feff}".as_bytes()) {
            ("starts with a byte order mark", format!("run: dos2unix {name}"))
        } else if !self.text.starts_with(b"#!") {
            ("does not start with #!", "make #!/bin/bash its first line".into())
        } else if self.text.windows(2).any(|pair| pair == b"\r\n") {
            ("has DOS line breaks", format!("run: dos2unix {name}"))
        } else if self.text.contains(&b'\r') && !self.text.contains(&b'\n') {
            ("has old Mac line breaks", format!("run: mac2unix {name}"))
        } else {
            return Ok(());
        };
        Err(Problem::new(format!("Slurm cannot run {name}, which {fault}")).hint(fix))
    }
}

/// Adds what pyxis takes from its variables when an option is not given.
pub(super) fn add_pyxis_variables(
    options: &mut Options,
    variable: impl Fn(&str) -> Option<String>,
) {
    for name in PYXIS_OPTIONS {
        if let (false, Some(value)) = (options.has(name), variable(&pyxis_variable(name))) {
            // pyxis complains of an empty one, and goes on without it.
            options.0.extend((!value.is_empty()).then(|| (name.into(), value)));
        }
    }
}
