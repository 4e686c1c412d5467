//! Slurm's short form for a list of nodes, such as `gpu[01-04,07],login`.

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

/// There are none if `list` cannot be read.
pub fn distinct_nodes(list: &str) -> Vec<String> {
    let (mut nodes, mut seen) =
        (expand(list).unwrap_or_default(), std::collections::HashSet::new());
    nodes.retain(|node| seen.insert(node.clone()));
    nodes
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
    fn a_broken_or_huge_list_is_refused() {
        for list in ["n[1-", "n]", "n[2-1]", "n[a]", "n[0-4000000000]", "a[1-999]b[1-999]"] {
            assert!(expand(list).unwrap_err().hint.is_some(), "{list}");
        }
    }
}
