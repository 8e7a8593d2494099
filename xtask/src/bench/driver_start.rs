//! The start of a driver container with and without the build cache, on NVIDIA's entry point and installer.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use gpu_driver_lab::{workspace_binary, workspace_root};

use super::report::Report;

/// What the entry point prints once the root is mounted, and the cache once it is up to date.
const MOUNTED: &str = "now waiting for signal";
const SETTLED: &str = "the driver is ready";
const START: &str = "nvidia-driver init";
const BUILD: &str = "/nvidia-launcher/ld.so --library-path /nvidia-launcher /nvidia-launcher/nvidia-validator \
                     build-cache build -- nvidia-driver init";
/// Files that only compiling needs or leaves, and those of the bench.
const OF_A_COMPILE: [&str; 8] = [
    "usr/src/linux-",
    "usr/src/kernels",
    "usr/lib/linux-kbuild",
    "usr/share/doc/linux-",
    "usr/share/lintian",
    "tmp/",
    "var/lib/nvidia/",
    "run/",
];

#[derive(clap::Args)]
pub(super) struct Inputs {
    /// For driver-start: NVIDIA's `nvidia-driver`, in its folder of gpu-driver-container; may be repeated.
    #[arg(long, value_name = "PATH", requires = "run_file")]
    script: Vec<PathBuf>,
    /// For driver-start: the driver's `.run` file, under the name that NVIDIA gives it.
    #[arg(long, value_name = "PATH")]
    run_file: Option<PathBuf>,
    /// For driver-start: also build as a pre-pull pod does, and start from that.
    #[arg(long)]
    build_ahead: bool,
}

pub(super) fn measure(inputs: &Inputs, report: &mut Report) -> Result<()> {
    let run_file = inputs.run_file.as_deref().filter(|_| !inputs.script.is_empty());
    let run_file = run_file.context("driver-start needs --script and --run-file")?;
    let folder = workspace_root().join("target/driver-start");
    succeed(Command::new(tool("prepare.sh")).arg(&folder))
        .context("this needs root on Debian 12, and debootstrap")?;
    let validator = workspace_binary("nvidia-validator")?;
    succeed(Command::new(validator).args(["build-cache", "install"]).arg(folder.join("launcher")))?;

    for script in &inputs.script {
        let root = Root { folder: &folder, script, run_file };
        let name = script.parent().and_then(Path::file_name).unwrap_or_default().to_string_lossy();
        fs::remove_dir_all(folder.join("cache")).ok();
        // A start that finds the cache empty is the stock one.
        let stock = root.run(START, true, "compiled at the start")?;
        let files = root.files()?;
        let cached = root.run(START, false, "from the node's cache")?;
        let lacking: Vec<_> = files.difference(&root.files()?).cloned().collect();
        let lacking: Vec<_> =
            lacking.iter().filter(|it| !OF_A_COMPILE.iter().any(|part| it.starts_with(part))).collect();
        ensure!(lacking.is_empty(), "a start from the cache lacks {lacking:?}");

        let compiles_twice = fs::read_to_string(script)?.contains("_create_driver_package");
        report.note(&format!("{name}: stock start"), stock, "s");
        report.note(&format!("{name}: cached start, with no mirror"), cached, "s");
        report.at_least(
            &format!("{name}: stock over cached"),
            stock / cached,
            "x",
            if compiles_twice { 20.0 } else { 10.0 },
        );
        if inputs.build_ahead {
            fs::remove_dir_all(folder.join("cache"))?;
            report.note(&format!("{name}: build ahead"), root.run(BUILD, true, ".tar")?, "s");
            report.note(
                &format!("{name}: start from that"),
                root.run(START, false, "from the node's cache")?,
                "s",
            );
        }
    }
    Ok(())
}

struct Root<'a> {
    folder: &'a Path,
    script: &'a Path,
    run_file: &'a Path,
}

impl Root<'_> {
    /// Returns the seconds until the root is mounted, or the command ends. Its output must have `expected` in it.
    fn run(&self, command: &str, has_mirror: bool, expected: &str) -> Result<f64> {
        for written in ["upper", "work"] {
            fs::remove_dir_all(self.folder.join(written)).ok();
        }
        let ((output, input), log_path) = (std::io::pipe()?, self.folder.join("output.log"));
        let (mut log, started) = (File::create(&log_path)?, Instant::now());
        let mut child = Command::new("unshare")
            .args(["--user", "--map-root-user", "--mount", "--net", "--pid", "--fork", "--kill-child"])
            .args([&tool("enter.sh"), self.folder, self.script, self.run_file])
            .arg("BASH_ENV=/nvidia-launcher/hook.sh")
            .args(command.split_whitespace())
            .env_clear()
            .env("PATH", "/usr/sbin:/usr/bin")
            .envs((!has_mirror).then_some(("NO_MIRROR", "")))
            .stdout(input.try_clone()?)
            .stderr(input)
            .spawn()?;
        let (mut mounted, mut is_as_expected) = (None, false);
        for line in BufReader::new(output).split(b'\n') {
            let line = String::from_utf8_lossy(&line?).into_owned();
            writeln!(log, "{:6.1} {line}", started.elapsed().as_secs_f64())?;
            is_as_expected |= line.contains(expected);
            if line.contains(MOUNTED) {
                mounted = Some(started.elapsed());
                // In place of the startup probe, which needs a GPU.
                let root = format!("/proc/{}/root{}/root", child.id(), self.folder.display());
                fs::write(format!("{root}/run/nvidia/validations/.driver-ctr-ready"), "")?;
            } else if line.contains(SETTLED) {
                child.kill()?;
            }
        }
        let has_worked = child.wait()?.success() || mounted.is_some();
        ensure!(has_worked && is_as_expected, "`{command}` went wrong; see {}", log_path.display());
        Ok(mounted.unwrap_or_else(|| started.elapsed()).as_secs_f64())
    }

    /// What the last run has written.
    fn files(&self) -> Result<BTreeSet<String>> {
        let mut find = Command::new("find");
        let listed =
            find.arg(self.folder.join("upper")).args(["!", "-type", "d", "-printf", "%P\n"]).output()?;
        Ok(String::from_utf8_lossy(&listed.stdout).lines().map(Into::into).collect())
    }
}

fn tool(name: &str) -> PathBuf {
    workspace_root().join("xtask/driver-root").join(name)
}

fn succeed(command: &mut Command) -> Result<()> {
    let status = command.status().with_context(|| format!("running {command:?}"))?;
    ensure!(status.success(), "{command:?} ended with {status}");
    Ok(())
}
