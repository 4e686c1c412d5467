//! What cp, tar and the other file tools write.

use super::path_use::{PathOrigin, PathUse, Purpose};
use crate::text::among;
use sstage_site::submission::Word;

/// `None` for a program that is not one of them.
pub fn of_file_tool(name: &str, arguments: &[Word]) -> Option<Vec<PathUse>> {
    const OF_CP: &str = "-t --target-directory -S --suffix";
    const OF_RSYNC: &str =
        "-e -f --exclude --exclude-from --files-from --filter --include --link-dest";
    let (tool, with_value) = match name {
        "cp" => (PathOrigin::Cp, OF_CP),
        "mv" => (PathOrigin::Mv, OF_CP),
        "ln" => (PathOrigin::Ln, OF_CP),
        "rsync" => (PathOrigin::Rsync, OF_RSYNC),
        "mkdir" => (PathOrigin::Mkdir, "-m --mode"),
        "touch" => (PathOrigin::Touch, "-d --date -r --reference -t"),
        "rm" => (PathOrigin::Rm, ""),
        "rmdir" => (PathOrigin::Rmdir, ""),
        "tee" => (PathOrigin::Tee, ""),
        "unzip" => (PathOrigin::Unzip, "-d"),
        "tar" => return Some(of_tar(arguments)),
        _ => return None,
    };
    let mut operands = Vec::new();
    let mut words = arguments.iter().map(Word::as_str);
    while let Some(word) = words.next() {
        let (flag, value) =
            word.split_once('=').map_or((word, None), |(flag, value)| (flag, Some(value)));
        // `-rt DIR` ends in `-t`.
        let is_short = flag.starts_with('-') && !flag.starts_with("--");
        let flag = if is_short { format!("-{}", flag.chars().last()?) } else { flag.into() };
        if among(&flag, with_value) {
            operands.extend(value.or_else(|| words.next()).map(|value| (flag, value)));
        } else if !word.starts_with('-') {
            operands.push((String::new(), word));
        }
    }
    let given =
        |flags| operands.iter().find(|(flag, _)| among(flag, flags)).map(|(_, value)| *value);
    let plain: Vec<&str> =
        operands.iter().filter(|(flag, _)| flag.is_empty()).map(|(_, word)| *word).collect();
    let last = plain.last().copied().filter(|last| plain.len() > 1 && !last.contains(':'));
    let target = given("-t --target-directory");
    let written = match tool {
        PathOrigin::Cp | PathOrigin::Ln | PathOrigin::Rsync => Vec::from_iter(target.or(last)),
        PathOrigin::Unzip => Vec::from_iter(given("-d")),
        PathOrigin::Mv => plain.into_iter().chain(target).collect(),
        _ => plain,
    };
    let purpose = if tool == PathOrigin::Mkdir { Purpose::MakeDir } else { Purpose::Write };
    Some(
        written
            .into_iter()
            .map(|path| PathUse::likely(purpose, tool.clone(), path.into()))
            .collect(),
    )
}

fn of_tar(arguments: &[Word]) -> Vec<PathUse> {
    let letters = |index: usize| {
        let word = arguments[index].as_str();
        let is_letters =
            !word.starts_with("--") && (index == 0 || word.starts_with('-')) && !word.contains('/');
        if is_letters { word } else { "" }
    };
    let find = |letter: char, long: &str| {
        (0..arguments.len()).find(|&index| {
            letters(index).contains(letter) || arguments[index].split('=').next() == Some(long)
        })
    };
    let value = |letter, long| {
        let index = find(letter, long)?;
        let next = arguments
            .get(index + 1)
            .filter(|_| arguments[index] == *long || letters(index).ends_with(letter));
        arguments[index].split_once('=').map(|(_, value)| value).or(next.map(Word::as_str))
    };
    let (tool, written) = match (find('x', "--extract"), find('c', "--create")) {
        (Some(_), None) => (PathOrigin::TarExtract, value('C', "--directory")),
        (None, Some(_)) => {
            (PathOrigin::TarCreate, value('f', "--file").filter(|file| *file != "-"))
        }
        _ => return Vec::new(),
    };
    Vec::from_iter(written.map(|path| PathUse::likely(Purpose::Write, tool, path.into())))
}
