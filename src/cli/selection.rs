//! What to take of a source, and the options of sbatch that say the same.

use std::ffi::OsString;
use std::path::Path;

use super::copy::{Layout, source_of, url_of};
use sstage_base::message::{Context, Result};
use sstage_base::url::Scheme;
use sstage_files::copy::{Excludes, Options, Source};
use sstage_site::config::Config;
use sstage_site::request::{Pattern, escape};

// A doc comment would become the help of each command.
#[derive(clap::Args)]
pub struct Selection {
    /// Each SRC is an archive, to be unpacked
    #[arg(long)]
    pub extract: bool,
    #[command(flatten)]
    layout: Layout,
    /// Copy what absolute symbolic links point to, not the links, as a DVC store needs
    #[arg(long, conflicts_with = "extract")]
    pub follow: bool,
    /// Leave out names that match, such as '*.tmp'; a GLOB with a / matches paths below SRC
    #[arg(long, value_name = "GLOB")]
    pub exclude: Vec<OsString>,
}

impl Selection {
    pub fn open(&self, path: &Path, config: &Config) -> Result<(Source, Options)> {
        let mut options = Options::default();
        (options.exclude, options.follow) = (Excludes::new(&self.exclude)?, self.follow);
        let source = source_of(path.into(), self.extract, config, &mut options)?;
        self.layout.apply(&source, &mut options).map(|()| (source, options))
    }

    /// The option that stages `path` at `dest`, with these flags and `more`.
    pub fn option(&self, path: &Path, dest: &str, more: &[&str]) -> Result<OsString> {
        let source = match url_of(path)? {
            // Its percent signs are its own.
            Some(url) if url.scheme == Scheme::Http => path.into(),
            Some(_) => Pattern::literal(path).as_path().to_owned(),
            None => Pattern::literal(&std::path::absolute(path).on("find", path)?).as_path().into(),
        };
        let Layout { subdirs, nested } = self.layout;
        let own = [
            ("extract", self.extract),
            ("subdirs", subdirs),
            ("nested", nested),
            ("follow", self.follow),
        ];
        let flags: Vec<_> = own
            .iter()
            .filter(|(_, is_on)| *is_on)
            .map(|(flag, _)| *flag)
            .chain(more.to_vec())
            .collect();
        let mut option = OsString::from("--stage-to-scratch=");
        option.push(escape(source));
        option.push(format!(":{dest}:{}", flags.join("+")).trim_end_matches(':'));
        Ok(option)
    }

    pub fn exclude_options(&self) -> impl Iterator<Item = OsString> {
        self.exclude
            .iter()
            .map(|glob| ["--stage-exclude=".into(), escape(glob)].into_iter().collect())
    }
}
