//! What Linux's /proc says about a process and this machine.

use std::{collections::BTreeMap, fs, io, ops::Sub};

use crate::error::{Error, Result};

/// The unit of times in /proc, whatever the kernel's own tick is.
const TICKS_PER_SECOND: f64 = 100.0;

/// Seconds of CPU.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Cpu {
    pub user: f64,
    pub system: f64,
}

impl Cpu {
    pub fn total(self) -> f64 {
        self.user + self.system
    }
}

impl Sub for Cpu {
    type Output = Self;

    fn sub(self, earlier: Self) -> Self {
        Self {
            user: self.user - earlier.user,
            system: self.system - earlier.system,
        }
    }
}

/// The time of all threads, including those that have ended.
pub fn cpu(pid: u32) -> Result<Cpu> {
    read(&format!("/proc/{pid}/stat"), parse_stat).map(|(_, cpu)| cpu)
}

/// Each living thread's name and time, by thread id.
pub fn threads(pid: u32) -> Result<BTreeMap<String, (String, Cpu)>> {
    let dir = format!("/proc/{pid}/task");
    let entries = fs::read_dir(&dir).map_err(Error::in_file(&dir))?;
    let thread = |entry: fs::DirEntry| {
        let id = entry.file_name().into_string().ok()?;
        let stat = read(&format!("{dir}/{id}/stat"), parse_stat).ok()?;
        Some((id, stat))
    };
    Ok(entries.flatten().filter_map(thread).collect())
}

pub fn resident_mib(pid: u32) -> Result<f64> {
    status_mib(pid, "VmRSS")
}

pub fn peak_resident_mib(pid: u32) -> Result<f64> {
    status_mib(pid, "VmHWM")
}

/// The cores that this process may run on.
pub fn allowed_cores() -> Result<Vec<u32>> {
    read("/proc/self/status", |status| {
        parse_cores(field(status, "Cpus_allowed_list")?)
    })
}

pub fn machine() -> String {
    let model = read("/proc/cpuinfo", |text| {
        field(text, "model name").map(String::from)
    });
    let kernel = fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default();
    let model = model.unwrap_or_else(|_| std::env::consts::ARCH.into());
    format!("{model}, Linux {}", kernel.trim())
}

fn status_mib(pid: u32, name: &str) -> Result<f64> {
    read(&format!("/proc/{pid}/status"), |status| {
        let kib: f64 = field(status, name)?.strip_suffix(" kB")?.parse().ok()?;
        Some(kib / 1024.0)
    })
}

fn read<T>(path: &str, parse: impl FnOnce(&str) -> Option<T>) -> Result<T> {
    fs::read_to_string(path)
        .and_then(|text| parse(&text).ok_or(io::ErrorKind::InvalidData.into()))
        .map_err(Error::in_file(path))
}

fn field<'a>(text: &'a str, name: &str) -> Option<&'a str> {
    let mut fields = text.lines().filter_map(|line| line.split_once(':'));
    fields.find_map(|(key, value)| (key.trim() == name).then(|| value.trim()))
}

fn parse_stat(stat: &str) -> Option<(String, Cpu)> {
    // The name may itself hold spaces and brackets. utime and stime are fields 14 and 15.
    let (name, rest) = stat.split_once('(')?.1.rsplit_once(')')?;
    let mut times = rest.split_whitespace().skip(11);
    let mut seconds = || Some(times.next()?.parse::<f64>().ok()? / TICKS_PER_SECOND);
    let (user, system) = (seconds()?, seconds()?);
    Some((name.into(), Cpu { user, system }))
}

fn parse_cores(list: &str) -> Option<Vec<u32>> {
    let mut cores = Vec::new();
    for range in list.split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        cores.extend(first.parse::<u32>().ok()?..=last.parse().ok()?);
    }
    Some(cores)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_are_found_behind_an_awkward_name() {
        let stat = "42 (a) b (c) S 1 42 42 0 -1 4194560 900 0 3 0 250 125 7 9 20 0 4 0 100";
        let (user, system) = (2.5, 1.25);
        let expected = ("a) b (c".to_owned(), Cpu { user, system });
        assert_eq!(parse_stat(stat), Some(expected));
    }

    #[test]
    fn core_lists_hold_ranges_and_single_cores() {
        assert_eq!(parse_cores("0-2,5,8-9"), Some(vec![0, 1, 2, 5, 8, 9]));
    }
}
