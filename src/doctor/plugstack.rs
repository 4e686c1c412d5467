//! plugstack.conf, read the way Slurm reads it.

use std::path::{Path, PathBuf};

use sstage_files::copy::{Control, glob_matches};

/// A plugin's line.
pub struct PluginLine {
    pub required: bool,
    pub plugin: PathBuf,
    pub file: PathBuf,
}

impl PluginLine {
    pub fn is(&self, name: &str) -> bool {
        self.plugin.file_name().is_some_and(|file| file.to_string_lossy().contains(name))
    }
}

/// The plugins in the order in which they load. A missing file lists none.
pub fn read(file: &Path) -> Vec<PluginLine> {
    const DEEPEST_INCLUDE: u32 = 4;
    read_nested(file, DEEPEST_INCLUDE)
}

fn read_nested(file: &Path, depth_left: u32) -> Vec<PluginLine> {
    let text = std::fs::read(file).unwrap_or_default();
    let mut entries = Vec::new();
    for line in String::from_utf8_lossy(&text).lines() {
        let mut words = line.split('#').next().unwrap_or_default().split_whitespace();
        match (words.next(), words.next()) {
            (Some("include"), Some(pattern)) if depth_left > 0 => {
                for included in matches(&file.with_file_name(pattern)) {
                    entries.extend(read_nested(&included, depth_left - 1));
                }
            }
            (Some(need @ ("required" | "optional")), Some(plugin)) => entries.push(PluginLine {
                required: need == "required",
                plugin: plugin.into(),
                file: file.into(),
            }),
            _ => {}
        }
    }
    entries
}

/// The paths that a shell pattern names, in order.
pub fn matches(pattern: &Path) -> Vec<PathBuf> {
    // Slurm calls glob(3), to which braces are plain text, and `**` is one name.
    let pattern = pattern.to_string_lossy().replace('{', "[{]").replace('}', "[}]");
    glob_matches(pattern.replace("**", "*").as_ref(), &Control::default()).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn includes_load_in_name_order_and_a_loop_ends() {
        let dir = tempfile::tempdir().unwrap();
        let write = |name: &str, text: &str| std::fs::write(dir.path().join(name), text).unwrap();
        write("main", "# required /no.so\ninclude *.conf\noptional last.so # why");
        write("pyxis.conf", "required\t/spank_pyxis.so runtime_path=/run");
        write("00-sstage.conf", "optional /spank_sstage.so");
        write("loop", "include loop");
        let plugins: Vec<_> =
            read(&dir.path().join("main")).into_iter().map(|e| e.plugin).collect();
        assert_eq!(plugins, ["/spank_sstage.so", "/spank_pyxis.so", "last.so"].map(PathBuf::from));
        assert!(read(&dir.path().join("loop")).is_empty());
    }
}
