//! What `make -C worker install` installs, and programs that are built against it.

use std::{
    env,
    fs::{self, File},
    path::{Path, PathBuf},
    process::Command,
    sync::LazyLock,
};

use swml_tests::{Daemon, Netns, Process, TIMEOUT};

const WARNINGS: &str = "-Wall -Wextra -Werror";

pub fn repository() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

/// It takes the `libswml.so` beside this test, since Cargo would build the dependencies again.
pub fn make_install() -> Command {
    let built = env::current_exe().unwrap().ancestors().nth(2).unwrap().to_owned();
    assert!(built.join("libswml.so").is_file(), "no libswml.so: run `cargo build --workspace`");
    let mut command = Netns::machine().command("make");
    command.arg("-C").arg(repository().join("worker")).args(["install", "CARGO=true"]);
    command.arg(format!("CARGO_OUT={}", built.display()));
    command.arg(format!("BUILD={}/build", scratch().display()));
    command.args([format!("CFLAGS={WARNINGS}"), format!("CXXFLAGS={WARNINGS}")]);
    command
}

/// An empty directory, for which another run of the tests waits until this one has ended.
fn scratch() -> &'static Path {
    static SCRATCH: LazyLock<(PathBuf, File)> = LazyLock::new(|| {
        let path = Path::new(env!("CARGO_TARGET_TMPDIR")).join("installed");
        fs::create_dir_all(&path).unwrap();
        let lock = File::create(path.with_extension("lock")).unwrap();
        lock.lock().unwrap();
        fs::remove_dir_all(&path).unwrap();
        (path, lock)
    });
    &SCRATCH.0
}

/// Installs, once for all tests, and returns where.
pub fn prefix() -> &'static Path {
    static PREFIX: LazyLock<PathBuf> = LazyLock::new(|| {
        let (prefix, mut command) = (scratch().join("prefix"), make_install());
        command.arg(format!("PREFIX={}", prefix.display()));
        build(command);
        prefix
    });
    &PREFIX
}

/// Builds a file of the repository into the program `name`, with the pkg-config `package` if any.
pub fn compile(name: &str, compiler: &str, source: &str, package: Option<&str>) -> PathBuf {
    let (prefix, source) = (prefix().display(), repository().join(source));
    let flags = package.map_or(String::new(), |package| {
        format!("$(pkg-config --cflags --libs {package}) -Wl,-rpath,{prefix}/lib")
    });
    let mut command = Netns::machine().command("sh");
    command.arg("-c").arg(format!("{compiler} {WARNINGS} {} {flags} -o {name}", source.display()));
    command.env("PKG_CONFIG_PATH", format!("{prefix}/lib/pkgconfig")).current_dir(scratch());
    build(command);
    scratch().join(name)
}

/// A compiler needs seconds of CPU, which a loaded machine can stretch beyond the usual timeout.
fn build(command: Command) {
    Process::spawn(command).wait_within(10 * TIMEOUT).success();
}

/// The bytes that the daemon has received since it started.
pub fn bytes_received(daemon: &Daemon) -> u64 {
    daemon.admin("show ports")[0]["rx_bytes"].as_u64().unwrap()
}
