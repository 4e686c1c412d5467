//! The man pages and shell completions, made from the definitions that the programs use.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use clap::CommandFactory;
use clap_complete::Shell;
use clap_mangen::roff::{Roff, bold, italic, roman};

use super::Cli;
use sstage_base::message::{Context, Result};
use sstage_site::request::JobOption;

const COMPLETIONS: [(Shell, &str); 3] = [
    (Shell::Bash, "bash-completion/completions/sstage"),
    (Shell::Fish, "fish/vendor_completions.d/sstage.fish"),
    (Shell::Zsh, "zsh/site-functions/_sstage"),
];

#[derive(clap::Args)]
pub struct Args {
    /// Such as /usr/local/share
    share: PathBuf,
}

pub fn run(Args { share }: Args) -> Result<ExitCode> {
    let pages = share.join("man/man1");
    std::fs::create_dir_all(&pages).on("make", &pages)?;
    let command = Cli::command().after_long_help(
        "The exit status is 0 when done, perhaps with warnings, 1 when refused or failed, and 2 \
         for wrong usage. See sstage-options(7) for the options that sbatch, salloc and srun \
         gain, and sstage.toml(5) for the config.",
    );
    clap_mangen::generate_to(command, &pages).on("write man pages in", &pages)?;
    write(&share.join("man/man5/sstage.toml.5"), config_page().render().as_bytes())?;
    write(&share.join("man/man7/sstage-options.7"), options_page().render().as_bytes())?;
    for (shell, file) in COMPLETIONS {
        let mut script = Vec::new();
        clap_complete::generate(shell, &mut Cli::command(), "sstage", &mut script);
        write(&share.join(file), &script)?;
    }
    Ok(ExitCode::SUCCESS)
}

fn write(path: &Path, text: &[u8]) -> Result<()> {
    path.parent().map_or(Ok(()), std::fs::create_dir_all).on("make a folder for", path)?;
    std::fs::write(path, text).on("write", path)
}

fn page(name: &str, section: &str, summary: &str) -> Roff {
    let mut page = Roff::new();
    page.control("TH", [name, section]).control("SH", ["NAME"]);
    page.text([roman(format!("{name} - {summary}"))]);
    page
}

fn section(page: &mut Roff, title: &str, paragraphs: &[&str]) {
    page.control("SH", [title]);
    for paragraph in paragraphs {
        page.control("PP", []).text([roman(*paragraph)]);
    }
}

fn verbatim(page: &mut Roff, text: &str) {
    page.control("nf", []);
    for line in text.lines() {
        page.text([roman(line)]);
    }
    page.control("fi", []);
}

fn config_page() -> Roff {
    let mut page = page("sstage.toml", "5", "a site's settings for sstage");
    let description = [
        "/etc/slurm/sstage.toml is optional, and should be the same on every machine. It must \
         belong to root, be writable by root alone and be readable by all. It is read anew for \
         each job. An unknown key is an error, which fails only the jobs that ask sstage for \
         something. Run sstage doctor after an edit.",
        "Sizes are written as \"10G\" or \"10 GiB\", in powers of 1024. Times are written as \
         \"90s\", \"30m\" or \"1d 12h\". A path starts with /, is not /, and has no //, no space \
         and no final /.",
    ];
    section(&mut page, "DESCRIPTION", &description);
    section(&mut page, "KEYS", &[]);
    let (_preamble, keys) =
        include_str!("../../packaging/sstage.toml").split_once("\n\n").unwrap_or_default();
    // The keys are shown in force, and the prose as comments.
    verbatim(&mut page, &keys.replace("\n#", "\n").replace("\n ", "\n# "));
    section(&mut page, "SEE ALSO", &["sstage(1), sstage-doctor(1), sstage-options(7)"]);
    page
}

fn options_page() -> Roff {
    let mut page =
        page("sstage-options", "7", "options that sstage adds to sbatch, salloc and srun");
    section(&mut page, "OPTIONS", &[]);
    for option in JobOption::ALL {
        let [name, value, help] = option.help().map(|text| text.to_string_lossy());
        page.control("TP", []).text([bold(format!("--{name}")), roman("="), italic(value)]);
        page.text([roman(help)]);
    }
    let rules = [
        "Repeated options add up. A backslash protects a comma or a colon. The patterns %j %u %N \
         %x %A %a and %% expand as in --output. A relative path starts at the job's directory.",
        "DEST defaults to the last name of SRC. The matches of a glob, and the members of an \
         extracted archive, land inside DEST, by default at the top of scratch. A path inside \
         scratch may not be absolute, hold .. or collide with another.",
        "Results that cannot get home stay on the node, and the job's log gives the sstage fetch \
         command for them. Of different files with one name, the lowest-ranked node's keeps it, \
         and the others go to DEST.conflicts.",
        "With the flag resume of --stage-out, SRC starts as what DEST holds. With live, finished files \
         and saves go to DEST while the job runs, a save whole or not at all. Run sstage sync at the \
         script's end, so that the job fails if its results do not get home.",
        "A job's nodes read each source once in all, and pass it among themselves. With the flag \
         split, each node gets only its share of a glob's matches or of a tree's files.",
        "With the flag background, the job starts at once: DEST shows SRC, read-only, and then its \
         copy. With mount, SRC is an image from sstage pack, which is mounted read-only at DEST.",
        "Otherwise no task starts until every node has its data. If a copy fails, the job fails, and its \
         output says why. Steps use the job's data and may ask for more. A nested sbatch inherits \
         nothing.",
    ];
    section(&mut page, "RULES", &rules);
    let variables = "SSTAGE_DIR and SLURM_TMPDIR name the job's own directory on each node, which \
                     is deleted when the job ends. TMPDIR lies inside it, unless you chose one or the disk is nearly full.";
    section(&mut page, "ENVIRONMENT", &[variables]);
    section(&mut page, "EXAMPLE", &[]);
    verbatim(&mut page, include_str!("../../examples/demo/job.sbatch"));
    section(&mut page, "SEE ALSO", &["sbatch(1), sstage(1), sstage.toml(5)"]);
    page
}
