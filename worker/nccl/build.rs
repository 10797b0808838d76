fn main() {
    // The environment plugin has NCCL open the library again by this name, wherever its file is.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libnccl-net-swml.so");
    // NCCL unloads a plugin after its last communicator, while our threads may still be ending.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
    println!("cargo::rerun-if-changed=build.rs");
}
