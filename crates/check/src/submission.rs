//! Reads a submission's command line and batch script as its client does.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use super::command_line::{Component, components, option_variables, request};
use super::text::{absolute, last_name};
use super::{directives, shell};
use sstage_base::message::{Context, Problem, Result, quoted, shown};
use sstage_site::container::pyxis_variable;
use sstage_site::submission::{Client, ClientOptions, PYXIS_OPTIONS, Submission, Word};

pub struct BatchScript {
    pub name: Word,
    pub text: Vec<u8>,
    pub arguments: Vec<Word>,
}

/// Works out each component's options as the client would, without running the client.
pub fn read_options(mut submission: Submission) -> Result<Vec<Submission>> {
    let typed = components(submission.client, &submission.arguments);
    submission.options = typed[0].options.clone();
    let script = batch_script(&submission)?;
    script
        .iter()
        .filter(|_| !submission.options.has("wrap"))
        .try_for_each(BatchScript::refuse_as_sbatch_would)?;
    let default_name = match &script {
        Some(script) => Some(last_name(&script.name).trim_start_matches("--")),
        None => typed[0].command.first().map(|program| last_name(program)),
    };
    let directives = script.as_ref().map_or(Vec::new(), |script| directives::read(&script.text));
    let count = typed.len().max(directives.last().map_or(0, |last| last.component + 1));
    let read = |component: usize| {
        let mut options = ClientOptions::default();
        options.push("chdir", &submission.dir);
        default_name.inspect(|name| options.push("job-name", name));
        let own = directives.iter().filter(|directive| directive.component == component);
        options.0.extend(own.flat_map(|directive| directive.options.0.clone()));
        for (variable, name) in option_variables(submission.client) {
            submission.variable(variable).inspect(|value| options.push(name, value));
        }
        options
            .0
            .extend(typed.get(component).into_iter().flat_map(|typed| typed.options.0.clone()));
        let dir = absolute(&submission.dir, options.get("chdir").unwrap_or_default());
        let request = request(&options, &dir, submission.variable("HOME"))?;
        Ok(Submission { component, options, request, ..submission.clone() })
    };
    (0..count).map(read).collect()
}

/// This component as it stands on the command line.
pub fn typed(submission: &Submission) -> Component {
    let all = components(submission.client, &submission.arguments);
    // srun visits a component once for each of its groups, so the count is no guide then.
    let is_placed = all.len() == 1 || !all.iter().any(|typed| typed.options.has("het-group"));
    let command = match submission.command_at {
        Some(at) => submission.arguments.get(at..).unwrap_or_default().into(),
        None if submission.client == Client::Srun => all
            .get(submission.component)
            .filter(|_| is_placed)
            .map_or(Vec::new(), |typed| typed.command.clone()),
        None => all.last().map_or(Vec::new(), |last| last.command.clone()),
    };
    Component {
        options: all
            .get(submission.component)
            .map(|typed| typed.options.clone())
            .unwrap_or_default(),
        command,
        has_unknown_options: false,
    }
}

/// The batch script, up to one byte past the limit. `None` if it came through a pipe.
pub fn batch_script(submission: &Submission) -> Result<Option<BatchScript>> {
    if submission.client != Client::Sbatch {
        return Ok(None);
    }
    if let Some(text) = submission.options.get("wrap") {
        return Ok(Some(BatchScript {
            name: "--wrap".into(),
            text: text.as_bytes().into(),
            arguments: Vec::new(),
        }));
    }
    let mut arguments = typed(submission).command;
    let named = (!arguments.is_empty()).then(|| arguments.remove(0));
    let redirected =
        submission.input.clone().filter(|file| file.starts_with('/') && Path::new(file).is_file());
    let Some(name) = named.or(redirected.map(Word::from)) else { return Ok(None) };
    let path = absolute(&submission.dir, &name);
    let about = std::fs::metadata(&path).on("read", &name)?;
    if !about.is_file() && !about.is_dir() {
        return Ok(None);
    }
    let mut text = Vec::new();
    File::open(path)
        .and_then(|file| file.take(shell::MAX_BYTES as u64 + 1).read_to_end(&mut text))
        .on("read", &name)?;
    Ok(Some(BatchScript { name, text, arguments }))
}

impl BatchScript {
    fn refuse_as_sbatch_would(&self) -> Result<()> {
        let (name, file) = (shown(&self.name), quoted(&self.name));
        let (fault, fix) = if self.text.contains(&0) {
            ("holds NUL bytes", "save it as UTF-8 text".into())
        } else if self.text.starts_with("\u{feff}".as_bytes()) {
            ("starts with a byte order mark", format!("run: dos2unix {file}"))
        } else if !self.text.starts_with(b"#!") {
            ("does not start with #!", "make #!/bin/bash its first line".into())
        } else if self.text.windows(2).any(|pair| pair == b"\r\n") {
            ("has DOS line breaks", format!("run: dos2unix {file}"))
        } else if self.text.contains(&b'\r') && !self.text.contains(&b'\n') {
            ("has old Mac line breaks", format!("run: mac2unix {file}"))
        } else {
            return Ok(());
        };
        Err(Problem::new(format!("Slurm cannot run {name}, which {fault}")).hint(fix))
    }
}

/// Adds what pyxis takes from its variables when an option is not given.
pub fn add_pyxis_variables(options: &mut ClientOptions, variable: impl Fn(&str) -> Option<Word>) {
    for name in PYXIS_OPTIONS {
        if let (false, Some(value)) = (options.has(name), variable(&pyxis_variable(name))) {
            // pyxis complains of an empty one, and goes on without it.
            options.0.extend((!value.is_empty()).then(|| (name.into(), value)));
        }
    }
}
