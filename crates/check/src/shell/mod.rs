//! Follows a shell script to the commands that it would run. None of it is ever run.

mod conditions;
mod expand;
mod flow;
mod output;
mod parse;
mod pattern;
mod plain;
mod simple;
mod variables;

use super::text::{among, last_name};
use flow::MAX_COMMANDS;
pub use flow::{Command, Files};
use parse::{parse, without_placeholders};
use sstage_base::message::{Problem, Result, bytes};
pub use variables::{ARGUMENTS, ShellVariables};

pub const MAX_BYTES: usize = 1 << 20;
const SHELLS: &str = "sh bash dash ksh zsh";

/// Visits the commands of `script`. There are none if it is not valid shell, and an error past a limit.
pub fn follow(
    script: &[u8],
    variables: &mut ShellVariables,
    files: &dyn Files,
    visit: &mut dyn FnMut(Command),
) -> Result<()> {
    if script.len() > MAX_BYTES {
        return Err(Problem::new(format!("it is larger than {}", bytes(MAX_BYTES as u64))));
    }
    let text = String::from_utf8_lossy(script);
    let interpreter = text.strip_prefix("#!").and_then(|rest| rest.lines().next());
    if interpreter.is_some_and(|line| !line.split_whitespace().any(is_shell)) {
        return Ok(());
    }
    let mut shell = flow::Shell::new(variables, files, visit);
    if let Some(program) = parse(&without_placeholders(&text)) {
        shell.program(&program);
    }
    if shell.steps > MAX_COMMANDS {
        return Err(Problem::new(format!("it runs more than {MAX_COMMANDS} commands")));
    }
    Ok(())
}

pub fn is_shell(program: &str) -> bool {
    among(last_name(program), SHELLS)
}

#[cfg(test)]
mod tests;
