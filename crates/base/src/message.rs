//! What users read: problems with their cause and fix, and names made safe to print.

use std::ffi::OsStr;
use std::fmt::{self, Write};
use std::io;
use std::os::unix::ffi::OsStrExt;

use nix::errno::Errno;
use serde::{Deserialize, Serialize};

pub type Result<T, E = Problem> = std::result::Result<T, E>;

/// Something that went wrong, or is likely to, in words for the person who must act.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Problem {
    pub cause: String,
    pub hint: Option<String>,
    /// The check rule that found it.
    #[doc(hidden)]
    pub rule: Option<String>,
    /// The system's error number, where a system call failed.
    pub errno: Option<i32>,
    /// It is never sent or stored, so a user's worker cannot make root believe one.
    #[doc(hidden)]
    #[serde(skip)]
    pub kind: Option<ProblemKind>,
}

/// What callers must tell apart, and no system call reported.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ProblemKind {
    /// The job ended or a process was killed. The work itself did not fail, and may start again.
    Interrupted,
    TimedOut,
    /// A worker made no progress for too long.
    Stalled,
    /// Another process kept a lock for too long.
    Locked,
}

impl Problem {
    pub fn new(cause: impl Into<String>) -> Self {
        Self { cause: cause.into(), hint: None, rule: None, errno: None, kind: None }
    }

    /// A failed system call. `doing` completes "cannot ...".
    pub fn io(doing: impl fmt::Display, error: impl Into<io::Error>) -> Self {
        let error = error.into();
        let errno = error.raw_os_error();
        let why = errno.map_or_else(|| error.to_string(), |n| Errno::from_raw(n).desc().into());
        Self { errno, ..Self::new(format!("cannot {doing}: {why}")) }
    }

    pub fn hint(self, fix: impl Into<String>) -> Self {
        Self { hint: Some(fix.into()), ..self }
    }

    #[doc(hidden)]
    pub fn rule(self, name: &str) -> Self {
        Self { rule: Some(name.into()), ..self }
    }

    #[doc(hidden)]
    pub fn of_kind(self, kind: ProblemKind) -> Self {
        Self { kind: Some(kind), ..self }
    }

    #[doc(hidden)]
    pub fn has_kind(&self, kind: ProblemKind) -> bool {
        self.kind == Some(kind)
    }

    /// For a problem in sstage's words that the system would have reported as `errno`.
    #[doc(hidden)]
    pub fn errno(self, errno: Errno) -> Self {
        Self { errno: Some(errno as i32), ..self }
    }

    /// The same problem in other words.
    #[doc(hidden)]
    pub fn reworded(self, cause: String) -> Self {
        Self { cause, ..self }
    }

    /// Says where it happened, before the cause.
    pub fn within(self, place: impl fmt::Display) -> Self {
        Self { cause: format!("{place}: {}", self.cause), ..self }
    }

    #[doc(hidden)]
    pub fn is(&self, errno: Errno) -> bool {
        self.errno == Some(errno as i32)
    }

    /// Whether other groups or a fresh Kerberos ticket might have prevented it.
    #[doc(hidden)]
    pub fn is_denial(&self) -> bool {
        [Errno::EACCES, Errno::EKEYEXPIRED, Errno::ENOKEY].into_iter().any(|errno| self.is(errno))
    }

    /// `sstage: error: CAUSE [rule]` and the `hint:` line, with no final newline.
    pub fn as_error(&self) -> String {
        self.render("error")
    }

    pub fn as_warning(&self) -> String {
        self.render("warning")
    }

    fn render(&self, severity: &str) -> String {
        let rule = self.rule.as_ref().map(|rule| format!(" [{}]", shown(rule)));
        let hint = self.hint.as_ref().map(|hint| format!("\nhint: {}", shown(hint)));
        format!(
            "sstage: {severity}: {self}{}{}",
            rule.unwrap_or_default(),
            hint.unwrap_or_default()
        )
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        shown(&self.cause).fmt(f)
    }
}

impl std::error::Error for Problem {}

/// Turns a failed system call into a [`Problem`] that says what was being done.
pub trait Context<T> {
    /// "cannot VERB PATH: WHY"
    fn on(self, verb: &str, path: impl AsRef<OsStr>) -> Result<T>;
    /// "cannot DOING: WHY"
    fn doing(self, doing: &str) -> Result<T>;
}

impl<T, E: Into<io::Error>> Context<T> for Result<T, E> {
    fn on(self, verb: &str, path: impl AsRef<OsStr>) -> Result<T> {
        self.map_err(|error| Problem::io(format_args!("{verb} {}", shown(&path)), error))
    }

    fn doing(self, doing: &str) -> Result<T> {
        self.map_err(|error| Problem::io(doing, error))
    }
}

pub const ERASE_LINE: &str = "\r\x1b[K";

/// Replaces a terminal's last line. `part` is how much is done, if that is known.
pub fn progress_bar(text: &str, part: Option<f64>) -> String {
    const WIDTH: usize = 20;
    let bar = part
        .map(|part| format!("[{:WIDTH$}] ", "#".repeat((part.min(1.0) * WIDTH as f64) as usize)));
    format!("{ERASE_LINE}{:.79}", format!("{}{text}", bar.unwrap_or_default()))
}

/// Text that cannot forge a log line or drive a terminal. Escaping twice changes nothing.
pub fn shown<T: AsRef<OsStr> + ?Sized>(text: &T) -> impl fmt::Display {
    let mut safe = String::new();
    for chunk in text.as_ref().as_bytes().utf8_chunks() {
        for c in chunk.valid().chars() {
            if drives_terminal(c) {
                safe.extend(c.escape_default());
            } else {
                safe.push(c);
            }
        }
        for byte in chunk.invalid() {
            let _ = write!(safe, "\\x{byte:02x}");
        }
    }
    safe
}

fn drives_terminal(c: char) -> bool {
    c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// JSON to print. The format itself has only the controls below the space escaped.
#[doc(hidden)]
pub fn json(value: &impl Serialize) -> String {
    let mut safe = String::new();
    let plain = serde_json::to_string(value).expect("sstage's types have string keys");
    for c in plain.chars() {
        if drives_terminal(c) {
            let _ = write!(safe, "\\u{:04x}", u32::from(c));
        } else {
            safe.push(c);
        }
    }
    safe
}

/// One word of a command in a hint. A shell that it is pasted into gets the same bytes.
pub fn quoted<T: AsRef<OsStr> + ?Sized>(word: &T) -> String {
    let (bytes, text) = (word.as_ref().as_bytes(), shown(word).to_string());
    // shlex would also quote `,`, `%` and `=`, which most values of Slurm's options hold.
    let is_plain = |c: char| c.is_alphanumeric() || "%+,-./:=@_".contains(c);
    if text.as_bytes() != bytes {
        // Only this form can spell a byte that must not reach the terminal.
        format!("$'{}'", bytes.escape_ascii())
    } else if !text.is_empty() && !text.starts_with('=') && text.chars().all(is_plain) {
        text
    } else {
        shlex::try_quote(&text).map_or_else(|_| text.clone(), Into::into)
    }
}

/// A size such as `1.5 GiB`.
pub fn bytes(count: u64) -> String {
    const UNITS: [&str; 7] = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"];
    match count.checked_ilog(1024).unwrap_or(0) {
        0 => format!("{count} B"),
        power => {
            format!("{:.1} {}", count as f64 / 1024u64.pow(power) as f64, UNITS[power as usize])
        }
    }
}

/// A count with its noun, such as `1 file` or `3 files`.
pub fn counted(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// Some names, in order. A long list is cut short.
#[doc(hidden)]
pub fn listed(mut names: Vec<&str>) -> String {
    const MOST: usize = 8;
    names.sort_unstable_by_key(|name| (name.len(), *name));
    let more = if names.len() > MOST { " and others" } else { "" };
    names.truncate(MOST);
    format!("{}{more}", shown(&names.join(", ")))
}

/// The candidate that `typed` is most likely a slip for.
pub fn nearest<T: AsRef<str>>(typed: &str, candidates: impl Iterator<Item = T>) -> Option<T> {
    let most = (typed.len() / 4).clamp(1, 3);
    let typed = typed.to_lowercase();
    candidates
        .filter(|name| name.as_ref().len().abs_diff(typed.len()) <= most)
        .map(|name| (strsim::osa_distance(&typed, &name.as_ref().to_lowercase()), name))
        .filter(|(distance, _)| *distance <= most)
        .min_by(|a, b| (a.0, a.1.as_ref()).cmp(&(b.0, b.1.as_ref())))
        .map(|(_, name)| name)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_cannot_forge_a_line_or_drive_a_terminal() {
        let name = OsStr::from_bytes(b"caf\xc3\xa9\n\x1b[2J\xff");
        let once = shown(name).to_string();
        assert_eq!(once, r"café\n\u{1b}[2J\xff");
        assert_eq!(shown(&once).to_string(), once);
    }

    #[test]
    fn printed_json_holds_the_same_name_and_cannot_drive_a_terminal() {
        let name = "é\u{9b}2J\u{202e}\n";
        assert_eq!(json(&name), r#""é\u009b2J\u202e\n""#);
        assert_eq!(serde_json::from_str::<String>(&json(&name)).unwrap(), name);
    }

    #[test]
    fn a_shell_reads_a_quoted_word_back_as_it_was() {
        let words = ["a b", "$(id)", "`id`", "it's \"so\"", "*", "~", "a\\b!", "", "é#", "a\n'b"];
        for word in words.map(str::as_bytes).into_iter().chain([&b"\xffa\x1b"[..]]) {
            let line =
                shown(&format!("printf %s. {}", quoted(OsStr::from_bytes(word)))).to_string();
            let ran = std::process::Command::new("bash").args(["-c", &line]).output().unwrap();
            assert_eq!(ran.stdout, [word, b"."].concat(), "{line}");
        }
        assert_eq!(quoted("/données/%j:a=b,c"), "/données/%j:a=b,c");
    }

    #[test]
    fn a_problem_gives_cause_rule_and_fix() {
        let problem = Err::<(), _>(Errno::ENOENT).on("read", "/a\nb").unwrap_err();
        assert_eq!(
            problem.rule("missing").hint("make it").as_error(),
            "sstage: error: cannot read /a\\nb: No such file or directory [missing]\nhint: make it"
        );
    }

    #[test]
    fn sizes_use_powers_of_1024() {
        assert_eq!([0, 1023, 1536, 1 << 30].map(bytes), ["0 B", "1023 B", "1.5 KiB", "1.0 GiB"]);
    }
}
