//! Slurm's short form for a list of nodes, such as `gpu[01-04,07],login`.

use std::collections::BTreeSet;

use sstage_base::message::{Problem, Result, shown};

/// More than the largest cluster has.
const MAX_NAMES: usize = 200_000;
const MAX_NAME_BYTES: usize = 255;

/// The names in the order in which they are written, which in a job's list is that of their ranks.
pub fn expand(list: &str) -> Result<Vec<String>> {
    let mut in_brackets = false;
    let separates = |c: char| {
        in_brackets = (in_brackets || c == '[') && c != ']';
        !in_brackets && (c == ',' || c == ' ')
    };
    let mut names = Vec::new();
    for part in list.split(separates).filter(|part| !part.is_empty()) {
        names.extend(expand_one(part, MAX_NAMES.saturating_sub(names.len())).ok_or_else(|| {
            Problem::new(format!("`{}` is not a list of up to {MAX_NAMES} nodes", shown(list)))
                .hint("write it as Slurm does, such as n1,n2 or 'n[1-4]'")
        })?);
    }
    Ok(names)
}

fn expand_one(mut rest: &str, limit: usize) -> Option<Vec<String>> {
    let mut names = vec![String::new()];
    while let Some((text, after)) = rest.split_once('[') {
        let (ranges, after) = after.split_once(']')?;
        let numbers = numbers(ranges, limit / names.len())?;
        if names[0].len() + text.len() > MAX_NAME_BYTES {
            return None;
        }
        let numbered = |name| numbers.iter().map(move |number| format!("{name}{text}{number}"));
        names = names.iter().flat_map(numbered).collect();
        rest = after;
    }
    (!rest.contains(']') && rest.len() <= MAX_NAME_BYTES)
        .then(|| names.into_iter().map(|name| name + rest).collect())
}

fn numbers(ranges: &str, limit: usize) -> Option<Vec<String>> {
    let mut numbers = Vec::new();
    for range in ranges.split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let (width, first, last) =
            (first.len(), first.parse::<u32>().ok()?, last.parse::<u32>().ok()?);
        if width > 10 || last.checked_sub(first)? as usize >= limit - numbers.len() {
            return None;
        }
        numbers.extend((first..=last).map(|number| format!("{number:0width$}")));
    }
    Some(numbers)
}

/// The short form of `names`, in the order of their numbers.
pub fn compress<T: AsRef<str>>(names: &[T]) -> String {
    let cut = |name: &T| {
        let name = name.as_ref();
        let (text, digits) =
            name.split_at(name.trim_end_matches(|c: char| c.is_ascii_digit()).len());
        (text.to_owned(), digits.len(), digits.to_owned())
    };
    let names: BTreeSet<_> = names.iter().map(cut).collect();
    let names: Vec<_> = names.into_iter().map(|(text, _, digits)| (text, digits)).collect();
    let follows = |(_, one): &(String, String), (_, next): &(String, String)| {
        let after = one.parse::<u32>().map(|one| u64::from(one) + 1);
        after.is_ok_and(|after| format!("{after:0width$}", width = one.len()) == *next)
    };
    let lists = names.chunk_by(|one, next| one.0 == next.0 && !one.1.is_empty()).map(|alike| {
        let ranges = alike.chunk_by(follows).map(|run| match run {
            [(_, first), .., (_, last)] => format!("{first}-{last}"),
            one => one[0].1.clone(),
        });
        let (text, ranges) = (&alike[0].0, ranges.collect::<Vec<_>>().join(","));
        if alike.len() == 1 { format!("{text}{ranges}") } else { format!("{text}[{ranges}]") }
    });
    lists.collect::<Vec<_>>().join(",")
}

/// As [`expand`], with each name once.
pub fn distinct(list: &str) -> Result<Vec<String>> {
    let (mut nodes, mut seen) = (expand(list)?, std::collections::HashSet::new());
    nodes.retain(|node| seen.insert(node.clone()));
    Ok(nodes)
}

/// There are none if `list` cannot be read.
pub fn distinct_nodes(list: &str) -> Vec<String> {
    distinct(list).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranges_keep_their_order_and_their_zeros() {
        assert_eq!(expand("g[08-10,3],login").unwrap(), ["g08", "g09", "g10", "g3", "login"]);
        assert_eq!(expand("r[1-2]n[9-10]x").unwrap(), ["r1n9x", "r1n10x", "r2n9x", "r2n10x"]);
        assert!(expand("").unwrap().is_empty());
    }

    #[test]
    fn the_short_form_has_the_same_names() {
        for list in ["n[1-3,5,9-11]", "g[08-10],login,n,n1", "r1n[1-2],r2n1", "n[9,010]", ""] {
            let mut names = expand(list).unwrap();
            names.reverse();
            assert_eq!(compress(&names), list);
        }
    }

    #[test]
    fn a_broken_or_huge_list_is_refused() {
        for list in ["n[1-", "n]", "n[2-1]", "n[a]", "n[0-4000000000]", "a[1-999]b[1-999]"] {
            assert!(expand(list).unwrap_err().hint.is_some(), "{list}");
        }
    }
}
