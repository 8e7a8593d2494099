//! A process's CPU time and memory, from `/proc`.

use std::fs;

use anyhow::{Context, Result};

/// `USER_HZ`, which Linux fixes for programs whatever its own clock does.
const TICKS_PER_SECOND: f64 = 100.0;

pub(super) fn name(pid: u32) -> Result<String> {
    Ok(read(pid, "comm")?.trim().into())
}

/// User and system time of all its threads.
pub(super) fn cpu_seconds(pid: u32) -> Result<f64> {
    let stat = read(pid, "stat")?;
    // The name before the last bracket may hold spaces. utime and stime are fields 14 and 15.
    let fields = stat.rsplit(')').next().unwrap_or_default().split_whitespace();
    let ticks: Result<f64, _> = fields.skip(11).take(2).map(str::parse::<f64>).sum();
    Ok(ticks? / TICKS_PER_SECOND)
}

pub(super) fn peak_rss_mib(pid: u32) -> Result<f64> {
    let status = read(pid, "status")?;
    let kib = status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.split_whitespace().next());
    Ok(kib.with_context(|| format!("process {pid} has ended"))?.parse::<f64>()? / 1024.0)
}

fn read(pid: u32, file: &str) -> Result<String> {
    let path = format!("/proc/{pid}/{file}");
    fs::read_to_string(&path).with_context(|| format!("reading {path}"))
}
