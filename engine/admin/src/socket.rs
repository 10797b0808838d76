//! The admin socket's file: who may open it, and when it may be replaced.

use std::{
    fs::{self, DirBuilder, File},
    io::{self, ErrorKind},
    os::unix::{
        fs::{DirBuilderExt, FileTypeExt, MetadataExt},
        net::UnixListener,
    },
    path::{Path, PathBuf},
    thread,
    time::Duration,
};

use nix::sys::stat::{Mode, fchmod};
use socket2::{Domain, SockAddr, Socket, Type};

/// Removes the socket's file when dropped.
pub struct SocketFile {
    path: PathBuf,
    inode: u64,
}

/// Listens at `path`, for this user alone. A dead daemon's socket is replaced, and nothing else.
pub fn bind(path: &Path) -> io::Result<(UnixListener, SocketFile)> {
    let address = SockAddr::unix(path)
        .map_err(|_| io::Error::other("a socket's path can have 107 bytes at most"))?;
    let _turn = lock_directory(path);
    remove_if_stale(path, &address)?;

    let socket = Socket::new(Domain::UNIX, Type::STREAM, None)?;
    // Linux gives the file the socket's mode, so there is no moment at which others can open it.
    fchmod(&socket, Mode::S_IRUSR | Mode::S_IWUSR)?;
    socket.bind(&address)?;
    let file = SocketFile { path: path.into(), inode: path.metadata()?.ino() };
    socket.listen(128)?;
    Ok((socket.into(), file))
}

/// Makes the directory of the default socket, which may be in a place where anyone can write.
pub fn make_private_directory(socket: &Path) -> io::Result<()> {
    let directory = directory_of(socket);
    DirBuilder::new().recursive(true).mode(0o700).create(directory)?;
    if directory.symlink_metadata()?.uid() != nix::unistd::geteuid().as_raw() {
        return Err(io::Error::other("its directory belongs to another user"));
    }
    Ok(())
}

fn directory_of(socket: &Path) -> &Path {
    socket.parent().filter(|parent| *parent != Path::new("")).unwrap_or(Path::new("."))
}

/// A socket that is bound but not yet listening looks stale, so daemons take turns. Any program
/// can lock a directory, which is why this gives up after a second.
fn lock_directory(socket: &Path) -> Option<File> {
    let directory = File::open(directory_of(socket)).ok()?;
    for _ in 0..100 {
        if directory.try_lock().is_ok() {
            return Some(directory);
        }
        thread::sleep(Duration::from_millis(10));
    }
    None
}

fn remove_if_stale(path: &Path, address: &SockAddr) -> io::Result<()> {
    let Ok(file) = path.symlink_metadata() else { return Ok(()) };
    if !file.file_type().is_socket() {
        return Err(io::Error::other("something other than a socket is there"));
    }
    let probe = Socket::new(Domain::UNIX, Type::STREAM.nonblocking(), None)?;
    match probe.connect(address) {
        Err(error) if error.kind() == ErrorKind::ConnectionRefused => fs::remove_file(path),
        Err(error) if error.kind() != ErrorKind::WouldBlock => Err(error),
        _ => Err(io::Error::other("another daemon is using it")),
    }
}

impl Drop for SocketFile {
    fn drop(&mut self) {
        if self.path.metadata().is_ok_and(|file| file.ino() == self.inode) {
            fs::remove_file(&self.path).ok();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_dead_socket_is_replaced() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("admin.sock");
        drop(UnixListener::bind(&path).unwrap());

        let live = bind(&path).unwrap();
        assert_eq!(path.metadata().unwrap().mode() & 0o777, 0o600);
        assert_eq!(bind(&path).err().unwrap().to_string(), "another daemon is using it");
        drop(live);
        assert!(!path.exists());

        fs::write(&path, "notes").unwrap();
        assert!(bind(&path).is_err());
        assert_eq!(fs::read_to_string(&path).unwrap(), "notes");
    }
}
