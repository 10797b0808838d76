//! `swml run`. `tests/python/test_run.py` has what it does to Python.

mod mpirun;

use std::{
    env,
    fs::{self, Permissions},
    os::unix::{fs::PermissionsExt, process::ExitStatusExt},
    path::PathBuf,
    process::Command,
};

use nix::sys::signal::Signal;
use swml_tests::{Finished, Netns, Process, swml_binary};
use tempfile::TempDir;

/// A user with an empty home directory, and with `swml` installed in its `prefix`.
struct User(TempDir);

impl User {
    fn new() -> Self {
        // `swml run` keeps its files out of /tmp.
        let user = Self(TempDir::new_in(env::home_dir().unwrap()).unwrap());
        fs::create_dir_all(user.path("prefix/bin")).unwrap();
        // It looks beside its real path, so a symbolic link will not do.
        user.sh(&format!("ln {0:?} prefix/bin || cp {0:?} prefix/bin", swml_binary()));
        user
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().canonicalize().unwrap().join(name)
    }

    fn command(&self, netns: &Netns, script: &str) -> Command {
        let mut command = netns.command("sh");
        command.args(["-ec", script]).current_dir(self.path("")).env_clear();
        let path = format!("{}:{}", self.path("prefix/bin").display(), env::var("PATH").unwrap());
        command.env("HOME", self.path("")).env("PATH", path);
        command
    }

    fn try_sh(&self, script: &str) -> Finished {
        Process::run(self.command(&Netns::machine(), script))
    }

    #[track_caller]
    fn sh(&self, script: &str) -> String {
        self.try_sh(script).success()
    }
}

#[test]
fn the_command_gets_its_arguments_the_signals_and_the_last_word() {
    let user = User::new();
    assert_eq!(user.sh("swml run printf '%s|' --print -- 'a b' ''"), "--print|--|a b||");
    assert_eq!(user.try_sh("swml run -- sh -c 'exit 7'").status.code(), Some(7));
    let ignored = "grep SigIgn /proc/self/status";
    assert_eq!(user.sh(&format!("swml run {ignored}")), user.sh(ignored));

    let script = "exec swml run -- sh -c 'echo started >&2; exec sleep 600'";
    let mut sleeper = Process::spawn(user.command(&Netns::machine(), script));
    sleeper.wait_for_log("started");
    assert_eq!(sleeper.stop(Signal::SIGTERM).status.signal(), Some(Signal::SIGTERM as i32));
}

#[test]
fn a_command_that_cannot_start_has_a_shells_status() {
    let user = User::new();
    for (command, status, cause) in [("./absent", 127, "No such file"), ("./text", 126, "denied")] {
        let finished = user.try_sh(&format!("touch text; swml run -- {command}"));
        assert_eq!(finished.status.code(), Some(status));
        finished.failure(&[&format!("cannot run {command}"), cause]);
    }
    user.try_sh("swml run").failure(&["<COMMAND>"]);
}

#[test]
fn options_win_over_variables() {
    let script = "SWML_THREADS=many SWML_JOB=old swml run --controller a,b:7 --no-embed --job new \
        --threads 2 --timeout 1.5 --log off --wire mxfp8 -- printenv SWML_RUN SWML_CONTROLLER \
        SWML_EMBED SWML_JOB SWML_THREADS SWML_TIMEOUT SWML_LOG SWML_RUN_WIRE";
    assert_eq!(User::new().sh(script), "1\na,b:7\n0\nnew\n2\n1.5\noff\nmxfp8\n");
}

#[test]
fn a_malformed_setting_is_refused_before_the_command_starts() {
    let user = User::new();
    for (start, says) in [
        ("SWML_EMBED=yes swml run", "SWML_EMBED is \"yes\""),
        ("SWML_MPI_MIN_BYTES=4k swml run", "SWML_MPI_MIN_BYTES"),
        ("SWML_RENDEZVOUS=a:b swml run", "SWML_RENDEZVOUS"),
        ("swml run --controller a:99999", "a:99999"),
        ("swml run --threads 0", "1 to 16 threads"),
        ("swml run --timeout 5s", "number of seconds"),
        ("swml run --log loud", "off, error"),
        ("swml run --wire fp8", "bf16, mxfp8"),
        ("SWML_RUN_WIRE=fp8 swml run", "SWML_RUN_WIRE is \"fp8\""),
        ("swml run --wire bf16 --nccl-plugin a.so", "NCCL does not say which"),
        ("swml run --wire bf16 swml run --mpi-library a.so", "MPI does not say which"),
        ("swml run --job 'a\tb'", "control character"),
        ("swml run --mpi-library absent.so", "absent.so is not a file"),
        ("touch 'a b.so'; swml run --mpi-library 'a b.so'", "a space or a colon"),
        ("swml run --nccl-plugin absent.so", "absent.so is not a file"),
        ("touch a.so; swml run --nccl-plugin a.so", "must be named libnccl-net-swml.so"),
    ] {
        user.try_sh(&format!("{start} -- touch started")).failure(&[says]);
        assert!(!user.path("started").exists());
    }
}

#[test]
fn eval_and_nesting_give_the_same_environment() {
    let user = User::new();
    user.sh("mkdir prefix/lib; touch prefix/lib/libswml-mpi.so prefix/lib/libnccl-net-swml.so");
    let environment = |script: &str| {
        let options = r#"--job "it's \$a \"b\"""#;
        let script = script.replace("OPTIONS", options);
        user.sh(&format!("export PYTHONPATH='/a b::/c'; {script} env | sort"))
    };
    let plain = environment("swml run OPTIONS --");
    assert!(plain.contains("SWML_JOB=it's $a \"b\"\n") && plain.contains(":/a b::/c\n"), "{plain}");
    assert_eq!(environment(r#"eval "$(swml run --print OPTIONS)";"#), plain);
    assert_eq!(environment("swml run OPTIONS -- swml run --"), plain);
}

#[test]
fn the_token_is_neither_printed_nor_copied() {
    let user = User::new();
    assert!(!user.sh("SWML_TOKEN=secret swml run --print").contains("secret"));
    assert_eq!(user.sh("SWML_TOKEN=secret swml run -- env | grep secret"), "SWML_TOKEN=secret\n");
}

#[test]
fn the_nearest_mpi_library_is_preloaded_after_the_users_own() {
    let user = User::new();
    let seen = |start: &str| {
        let seen = user.sh(&format!("{start} -- sh -c 'echo \"$LD_PRELOAD $SWML_EMBED\"'"));
        seen.trim().replace(user.path("").to_str().unwrap(), "~/")
    };
    for directory in [".local/lib", "searched", "prefix/lib"] {
        user.sh(&format!("mkdir -p {directory}; touch {directory}/libswml-mpi.so"));
        let expected = format!("~/{directory}/libswml-mpi.so 1");
        assert_eq!(seen("LD_LIBRARY_PATH=$PWD/searched swml run"), expected);
    }
    let installed = "~/prefix/lib/libswml-mpi.so";
    assert_eq!(seen("swml run --controller a"), installed);
    assert_eq!(
        seen("LD_PRELOAD=libm.so.6 swml run --no-embed"),
        format!("libm.so.6:{installed} 0")
    );
    assert_eq!(seen("swml run --no-mpi"), "");
    assert_eq!(seen("swml run --controller a -- swml run --no-mpi"), "");
    let other = "swml run --mpi-library searched/libswml-mpi.so";
    for nested in [format!("swml run -- {other}"), format!("{other} -- swml run")] {
        assert_eq!(seen(&nested), "~/searched/libswml-mpi.so 1");
    }
}

#[test]
fn the_nearest_nccl_plugin_is_named_and_nothing_else_of_nccls() {
    let user = User::new();
    let seen = |start: &str| {
        let seen = user.sh(&format!("{start} -- env 2>&1 | sed -n '/^NCCL_/p; /^swml:/p'"));
        seen.trim().replace(user.path("").to_str().unwrap(), "~/")
    };
    let ours = |directory: &str| format!("NCCL_ENV_PLUGIN=~/{directory}/libnccl-net-swml.so");
    let wheel = "prefix/lib/python3.13/site-packages/swml";
    let debians_wheel = "prefix/lib/python3.14/dist-packages/swml";
    for directory in [".local/lib", "searched", "prefix/lib", debians_wheel, wheel] {
        user.sh(&format!("mkdir -p {directory}; touch {directory}/libnccl-net-swml.so"));
        assert_eq!(seen("LD_LIBRARY_PATH=$PWD/searched swml run"), ours(directory));
    }
    assert_eq!(seen("NCCL_ENV_PLUGIN= swml run"), ours(wheel));
    let other = "swml run --nccl-plugin searched/libnccl-net-swml.so";
    for start in [format!("NCCL_ENV_PLUGIN=site {other}"), format!("{other} -- swml run")] {
        assert_eq!(seen(&start), ours("searched"));
    }
    for nested in ["swml run -- swml run --no-nccl", "swml run --no-nccl -- swml run"] {
        assert_eq!(seen(nested), "NCCL_ENV_PLUGIN=none");
    }
    assert_eq!(seen("NCCL_ENV_PLUGIN=site swml run --no-nccl"), "NCCL_ENV_PLUGIN=site");
    let remarked = seen("NCCL_ENV_PLUGIN=site swml run");
    assert!(remarked.starts_with("swml: NCCL runs without swml's plugin"), "{remarked}");
    assert!(remarked.ends_with("\nNCCL_ENV_PLUGIN=site"), "{remarked}");
}

#[test]
fn no_code_is_put_where_other_users_can_write() {
    let user = User::new();
    user.sh("mkdir -p open/own; ln -s open/own link; touch file");
    fs::set_permissions(user.path("open"), Permissions::from_mode(0o1777)).unwrap();
    for (cache, says) in [
        ("open/own", "other users can write"),
        ("link", "other users can write"),
        ("file", "Not a directory"),
        ("a:b", "a colon"),
    ] {
        let script = format!("XDG_CACHE_HOME=$PWD/{cache} swml run -- env");
        let Finished { stdout, stderr, .. } = user.try_sh(&script);
        assert!(stderr.contains(says) && stderr.contains("XDG_CACHE_HOME"), "{stderr}");
        assert!(stdout.contains("\nSWML_RUN=1\n"), "{stdout}");
        assert!(!stdout.contains("PYTHONPATH"), "{stdout}");
    }
    assert_eq!(user.sh("find open -type f"), "");
}

#[test]
fn many_first_runs_at_once_each_find_whole_files() {
    let script =
        r#"for _ in $(seq 16); do swml run -- sh -c 'cat $PYTHONPATH/*.py | cksum' & done"#;
    let user = User::new();
    let sums = user.sh(&format!("({script}; wait) 2>&1 | sort -u"));
    user.sh("truncate --size 1 .cache/swml/run/*/*.py");
    assert_eq!(sums, user.sh("swml run -- sh -c 'cat $PYTHONPATH/*.py | cksum'"));
}
