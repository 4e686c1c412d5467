//! The records of pax extended headers. The tar crate's parser splits them at newlines, which
//! names and extended attributes may hold, so they are read here by their stated lengths.

use std::str::FromStr;

use nix::sys::time::TimeSpec;

use super::member::damaged;
use sstage_base::message::Result;

/// What extended headers say about the member that follows them.
#[derive(Clone, Default)]
pub struct Extensions {
    pub name: Option<Vec<u8>>,
    pub link: Option<Vec<u8>>,
    pub size: Option<u64>,
    pub modified: Option<TimeSpec>,
    pub sparse_name: Option<Vec<u8>>,
    /// The length of a sparse file, with its holes.
    pub sparse_size: Option<u64>,
    /// Offsets and lengths in turn.
    pub sparse_map: Vec<u64>,
    /// Sparse format 1.0 stores the map in front of the member's data.
    pub map_in_data: bool,
}

impl Extensions {
    pub fn read(&mut self, mut records: &[u8]) -> Result<()> {
        while records.first().is_some_and(|byte| *byte != 0) {
            let (key, value) = next_record(&mut records)
                .ok_or_else(|| damaged("an extended header is malformed"))?;
            match key {
                _ if value.is_empty() => {}
                b"path" => self.name = Some(value.into()),
                b"linkpath" => self.link = Some(value.into()),
                b"size" => self.size = Some(number(value)?),
                b"mtime" => self.modified = Some(time(value)?),
                b"GNU.sparse.name" => self.sparse_name = Some(value.into()),
                b"GNU.sparse.size" | b"GNU.sparse.realsize" => {
                    self.sparse_size = Some(number(value)?);
                }
                b"GNU.sparse.major" => self.map_in_data = value == b"1",
                b"GNU.sparse.map" | b"GNU.sparse.offset" | b"GNU.sparse.numbytes" => {
                    for text in value.split(|byte| *byte == b',') {
                        self.sparse_map.push(number(text)?);
                    }
                }
                _ => {}
            }
        }
        Ok(())
    }
}

/// Takes `LENGTH KEY=VALUE\n` from the front of `records`.
fn next_record<'a>(records: &mut &'a [u8]) -> Option<(&'a [u8], &'a [u8])> {
    let (digits, _) = split_at_first(records, b' ')?;
    let record = records.split_off(..number::<usize>(digits).ok()?)?;
    split_at_first(record.get(digits.len() + 1..)?.strip_suffix(b"\n")?, b'=')
}

fn split_at_first(text: &[u8], separator: u8) -> Option<(&[u8], &[u8])> {
    let at = text.iter().position(|byte| *byte == separator)?;
    Some((&text[..at], &text[at + 1..]))
}

pub fn number<T: FromStr>(text: &[u8]) -> Result<T> {
    let parsed = str::from_utf8(text).ok().and_then(|text| text.parse().ok());
    parsed.ok_or_else(|| damaged("an extended header holds a malformed number"))
}

fn time(text: &[u8]) -> Result<TimeSpec> {
    let (whole, fraction) = split_at_first(text, b'.').unwrap_or((text, b""));
    let digits: Vec<u8> = fraction.iter().copied().chain([b'0'; 9]).take(9).collect();
    let (seconds, nanoseconds) = (number::<i64>(whole)?, i64::from(number::<u32>(&digits)?));
    Ok(if whole.starts_with(b"-") && nanoseconds > 0 {
        TimeSpec::new(seconds.saturating_sub(1), 1_000_000_000 - nanoseconds)
    } else {
        TimeSpec::new(seconds, nanoseconds)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_may_hold_newlines_and_a_time_may_lie_before_1970() {
        let mut found = Extensions::default();
        found.read(b"14 path=a\nb=c\n15 mtime=-1.25\n").unwrap();
        assert_eq!(found.name.unwrap(), b"a\nb=c");
        assert_eq!(found.modified, Some(TimeSpec::new(-2, 750_000_000)));
    }

    #[test]
    fn a_record_with_a_wrong_length_is_damage() {
        for records in [&b"0 path=a\n"[..], b"99 path=a\n", b"8 path=ab\n", b"path=a\n"] {
            assert!(Extensions::default().read(records).is_err());
        }
    }
}
