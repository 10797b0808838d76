fn main() {
    // NCCL unloads a plugin after its last communicator, while our threads may still be ending.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
    println!("cargo::rerun-if-changed=build.rs");
}
