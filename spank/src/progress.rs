//! A waiting task's progress: a bar on a terminal, and elsewhere a plain line now and then.

use std::io::{IsTerminal, Write};
use std::time::{Duration, Instant};

use sstage_base::message::{ERASE_LINE, progress_bar};

const FIRST_LINE_AFTER: Duration = Duration::from_secs(2);
const LONGEST_SILENCE: Duration = Duration::from_secs(60);

pub struct ProgressBar {
    speaks: bool,
    shows_bar: bool,
    last_line: Instant,
    silence: Duration,
}

impl ProgressBar {
    /// Only one task of a step `speaks`.
    pub fn new(speaks: bool) -> Self {
        Self { speaks, shows_bar: false, last_line: Instant::now(), silence: FIRST_LINE_AFTER }
    }

    pub fn show(&mut self, text: &str, part: Option<f64>) {
        if self.speaks && std::io::stderr().is_terminal() {
            write(&progress_bar(text, part));
            self.shows_bar = true;
        } else if self.last_line.elapsed() >= self.silence {
            (self.last_line, self.silence) =
                (Instant::now(), LONGEST_SILENCE.min(self.silence * 2));
            let percent = part.map(|part| format!(" ({:.0}%)", part * 100.0));
            self.say(&format!("sstage: {text}{}", percent.unwrap_or_default()));
        }
    }

    pub fn say(&mut self, line: &str) {
        self.erase_bar();
        if self.speaks {
            crate::slurm::say(line);
        }
    }

    fn erase_bar(&mut self) {
        if std::mem::take(&mut self.shows_bar) {
            write(ERASE_LINE);
        }
    }
}

impl Drop for ProgressBar {
    fn drop(&mut self) {
        self.erase_bar();
    }
}

fn write(text: &str) {
    let _ = std::io::stderr().write_all(text.as_bytes());
}
