//! The toolkit's options that the launcher must know, read as the toolkit reads them: a flag, else the first
//! variable that is set.

use std::path::PathBuf;

use crate::settings::boolean;

/// The container runtime, as the toolkit calls it.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) enum Family {
    Containerd,
    CriO,
    Docker,
}

impl Family {
    /// Also the name of its systemd unit.
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Containerd => "containerd",
            Self::CriO => "crio",
            Self::Docker => "docker",
        }
    }
}

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) enum Restart {
    Signal,
    Systemd,
    Never,
}

/// How the toolkit reaches the runtime.
#[derive(Clone, Debug, Eq, PartialEq)]
pub(crate) enum Mode {
    Config(Places),
    /// By this file, which CRI-O reads as it changes.
    Hook(PathBuf),
    /// Through NRI, or not at all.
    NoFiles,
}

/// The runtime's files, under their paths in the toolkit's container.
#[derive(Clone, Debug, Eq, PartialEq)]
pub(crate) struct Places {
    pub(crate) family: Family,
    /// The runtime label of a node whose Kubernetes brings its own containerd.
    pub(crate) distribution: String,
    pub(crate) main: PathBuf,
    pub(crate) drop_in: Option<PathBuf>,
    pub(crate) drop_in_on_host: Option<PathBuf>,
    /// Where the file that containerd starts from may be, if it is not `main`.
    pub(crate) sources: Vec<PathBuf>,
    pub(crate) socket: PathBuf,
    pub(crate) handler: String,
    pub(crate) install_dir: PathBuf,
    pub(crate) restart: Restart,
}

#[derive(Clone, Debug)]
pub(crate) struct Options {
    pub(crate) mode: Mode,
    /// Whether the user wants nothing undone.
    pub(crate) no_clean_up: bool,
    pub(crate) pid_file: PathBuf,
    /// Less the flags that would win over the variables that the launcher sets.
    pub(crate) arguments: Vec<String>,
}

impl Options {
    pub(crate) fn read(
        arguments: &[String],
        variable: impl Fn(&str) -> Option<String>,
    ) -> Result<Self, String> {
        let mut given = Given { arguments: arguments.to_vec(), variable };
        let no_clean_up = given.is_on(&["no-daemon", "n"], "NO_DAEMON");
        given.remove(&["no-daemon", "n"], false);
        let family = match given.text(&["runtime", "r"], &["RUNTIME"]).as_deref() {
            Some("containerd") => Family::Containerd,
            Some("crio") => Family::CriO,
            Some("docker") | None => Family::Docker,
            Some(other) => return Err(format!("RUNTIME is {other:?}; use containerd, crio or docker")),
        };
        let mode = if given.is_on(&["no-runtime-config"], "NO_RUNTIME_CONFIG")
            || given.is_on(&["enable-nri-plugin", "p"], "ENABLE_NRI_PLUGIN")
        {
            Mode::NoFiles
        } else if family == Family::CriO
            && given.text(&["config-mode"], &["CRIO_CONFIG_MODE"]).as_deref() == Some("hook")
        {
            let directory =
                given.path(&["hooks-dir"], &["CRIO_HOOKS_DIR"], "/usr/share/containers/oci/hooks.d");
            let file = given.path(&["hook-filename"], &["CRIO_HOOK_FILENAME"], "oci-nvidia-hook.json");
            Mode::Hook(directory.join(file))
        } else {
            Mode::Config(given.places(family)?)
        };
        let pid_file =
            given.path(&["pid-file"], &["TOOLKIT_PID_FILE", "PID_FILE"], "/run/nvidia/toolkit/toolkit.pid");
        Ok(Self { mode, no_clean_up, pid_file, arguments: given.arguments })
    }
}

struct Given<F> {
    arguments: Vec<String>,
    variable: F,
}

impl<F: Fn(&str) -> Option<String>> Given<F> {
    fn places(&mut self, family: Family) -> Result<Places, String> {
        let (main, socket, restart) = match family {
            Family::Containerd => {
                ("/etc/containerd/config.toml", "/run/containerd/containerd.sock", Restart::Signal)
            }
            Family::CriO => ("/etc/crio/crio.conf", "/host/run/crio/crio.sock", Restart::Systemd),
            Family::Docker => ("/etc/docker/daemon.json", "/var/run/docker.sock", Restart::Signal),
        };
        let own_mode = format!("{}_RESTART_MODE", family.name().to_uppercase());
        let restart = match self.text(&["restart-mode"], &["RUNTIME_RESTART_MODE", &own_mode]).as_deref() {
            None => restart,
            Some("systemd") => Restart::Systemd,
            Some("none") => Restart::Never,
            Some("signal") if family != Family::CriO => Restart::Signal,
            Some(other) => {
                return Err(format!("RUNTIME_RESTART_MODE cannot be {other:?} for {}", family.name()));
            }
        };
        let source_flags = ["config-source", "config-sources"];
        let sources = self.text(&source_flags, &["RUNTIME_CONFIG_SOURCES", "RUNTIME_CONFIG_SOURCE"]);
        let files =
            sources.iter().flat_map(|list| list.split(',')).filter_map(|it| it.trim().strip_prefix("file="));
        let drop_in = self.text(&["drop-in-config"], &["RUNTIME_DROP_IN_CONFIG"]).map(PathBuf::from);
        let drop_in = drop_in.filter(|_| family != Family::Docker);
        let on_host = self.text(&["drop-in-config-host-path"], &["RUNTIME_DROP_IN_CONFIG_HOST_PATH"]);
        let handler = self.text(
            &["runtime-name", "nvidia-runtime-name", "runtime-class"],
            &["NVIDIA_RUNTIME_NAME", "CONTAINERD_RUNTIME_CLASS", "DOCKER_RUNTIME_NAME"],
        );
        let places = Places {
            family,
            distribution: (self.variable)("KUBERNETES_DISTRIBUTION").unwrap_or_default(),
            main: self.path(&["config"], &["RUNTIME_CONFIG", "CONTAINERD_CONFIG", "DOCKER_CONFIG"], main),
            drop_in_on_host: on_host.map(PathBuf::from).or_else(|| drop_in.clone()),
            drop_in,
            sources: files.map(|path| path.trim().into()).collect(),
            socket: match family {
                // Its socket is not mounted, and the toolkit takes no notice of these options.
                Family::CriO => socket.into(),
                _ => {
                    self.path(&["socket"], &["RUNTIME_SOCKET", "CONTAINERD_SOCKET", "DOCKER_SOCKET"], socket)
                }
            },
            handler: handler.unwrap_or_else(|| "nvidia".into()),
            install_dir: self.path(
                &["toolkit-install-dir", "root"],
                &["TOOLKIT_INSTALL_DIR", "ROOT"],
                "/usr/local/nvidia",
            ),
            restart,
        };
        self.remove(&["config", "drop-in-config", "restart-mode"], true);
        if family == Family::Containerd {
            self.remove(&source_flags, true);
        }
        Ok(places)
    }

    /// Each use of a flag: where it is, and what follows its `=`.
    fn uses<'a>(&'a self, flags: &'a [&str]) -> impl DoubleEndedIterator<Item = (usize, Option<&'a str>)> {
        self.arguments.iter().enumerate().filter_map(|(at, word)| {
            let word = word.strip_prefix("--").or_else(|| word.strip_prefix('-'))?;
            let (name, value) =
                word.split_once('=').map_or((word, None), |(name, value)| (name, Some(value)));
            flags.contains(&name).then_some((at, value))
        })
    }

    fn text(&self, flags: &[&str], variables: &[&str]) -> Option<String> {
        let flag = self
            .uses(flags)
            .next_back()
            .and_then(|(at, value)| value.map(String::from).or_else(|| self.arguments.get(at + 1).cloned()));
        flag.or_else(|| variables.iter().find_map(|name| (self.variable)(name))).filter(|it| !it.is_empty())
    }

    fn path(&self, flags: &[&str], variables: &[&str], default: &str) -> PathBuf {
        self.text(flags, variables).unwrap_or_else(|| default.into()).into()
    }

    fn is_on(&self, flags: &[&str], variable: &str) -> bool {
        let flag = self.uses(flags).next_back().map(|(_, value)| value.unwrap_or("true").to_owned());
        flag.or_else(|| (self.variable)(variable)).is_some_and(|value| boolean(&value) == Ok(true))
    }

    fn remove(&mut self, flags: &[&str], takes_value: bool) {
        let words =
            |(at, value): (usize, Option<&str>)| at..=at + usize::from(takes_value && value.is_none());
        let unwanted: Vec<_> = self.uses(flags).flat_map(words).collect();
        let all = std::mem::take(&mut self.arguments).into_iter().enumerate();
        self.arguments = all.filter(|(at, _)| !unwanted.contains(at)).map(|(_, word)| word).collect();
    }
}
