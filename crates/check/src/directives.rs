//! A script's `#SBATCH` lines, split as sbatch splits them: with quotes, but no expansion.

use super::command_line::leading_options;
use sstage_site::submission::{Client, ClientOptions, Word};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Directive {
    pub line: usize,
    /// Which part of a heterogeneous job it is for.
    pub component: usize,
    pub options: ClientOptions,
    /// The rest of the last word, which a `#` in it turned into a comment.
    pub cut_off: Option<String>,
}

/// The directives before the first command.
pub fn read(script: &[u8]) -> Vec<Directive> {
    let script = String::from_utf8_lossy(script);
    let before_commands =
        |line: &&str| matches!(line.trim_start().chars().next(), None | Some('#'));
    let mut directives = Vec::new();
    let mut component = 0;
    for (line, text) in (1..).zip(script.lines().take_while(before_commands)) {
        let Some(text) = text.strip_prefix("#SBATCH").or(text.strip_prefix("#SLURM")) else {
            continue;
        };
        let (mut words, cut_off) = split(text);
        if words.first().is_some_and(|word| ["hetjob", "packjob"].contains(&&*word.to_lowercase()))
        {
            component += 1;
            words.remove(0);
        }
        let (options, _) = leading_options(Client::Sbatch, &words);
        directives.push(Directive { line, component, options, cut_off });
    }
    directives
}

fn split(line: &str) -> (Vec<Word>, Option<String>) {
    let mut words = Vec::new();
    let (mut word, mut quote) = (String::new(), None);
    let mut rest = line.chars();
    while let Some(next) = rest.next() {
        match next {
            '\\' => word.extend(rest.next()),
            _ if quote == Some(next) => quote = None,
            _ if quote.is_some() => word.push(next),
            '"' | '\'' => quote = Some(next),
            '#' if word.is_empty() => break,
            '#' => {
                words.push(word.into());
                return (words, Some(rest.take_while(|next| !next.is_whitespace()).collect()));
            }
            _ if !next.is_ascii_whitespace() => word.push(next),
            _ if word.is_empty() => {}
            _ => words.push(std::mem::take(&mut word).into()),
        }
    }
    words.extend((!word.is_empty()).then_some(word.into()));
    (words, None)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_lines_in_column_zero_before_the_first_command_count() {
        let script = "#!/bin/sh\n##SBATCH -o a\n# SBATCH -o b\n #SBATCH -o c\n\n\
            #SBATCH -N2\t-o 'my log' # -o d\n#SBATCH hetjob\n#SBATCH -o e\\ f\ntrue\n#SBATCH -o g\n";
        let directives = read(script.as_bytes());
        let logs = directives
            .iter()
            .filter_map(|d| Some((d.line, d.component, d.options.get("output")?.as_str())));
        assert_eq!(logs.collect::<Vec<_>>(), [(6, 0, "my log"), (8, 1, "e f")]);
    }

    #[test]
    fn a_hash_ends_the_line_even_inside_a_word() {
        let cut = &read(b"#SBATCH --container-image=reg#team/img -N2")[0];
        assert_eq!(
            (cut.options.get("container-image"), cut.cut_off.as_deref()),
            (Some(&"reg".into()), Some("team/img"))
        );
        assert_eq!(read(b"#SBATCH --container-image=\"reg#team/img\"")[0].cut_off, None);
    }
}
