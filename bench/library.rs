//! Lets the benchmarks time the parts of the library that no command runs alone.

use std::fs::File;
use std::os::fd::AsFd;
use std::path::PathBuf;

use clap::Parser;
use sstage::copy::{self, Control, Options, Source};
use sstage_base::message::{Context, Result};
use sstage_files::remove;

#[derive(Parser)]
enum Command {
    Remove { parent: PathBuf, name: PathBuf },
    Survey { source: PathBuf },
}

fn main() -> Result<()> {
    match Command::parse() {
        Command::Remove { parent, name } => {
            let parent = File::open(&parent).on("open", &parent)?;
            remove::tree(parent.as_fd(), name.as_os_str())?;
        }
        Command::Survey { source } => {
            let (options, control) = (Options::default(), Control::default());
            copy::survey(&Source::plain(source), &options, &control, &|_| Ok(()))?;
        }
    }
    Ok(())
}
