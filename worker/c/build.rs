fn main() {
    // The number is `SWML_ABI_VERSION` in swml.h, by which the Makefile names the file.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libswml.so.1");
    println!("cargo::rerun-if-changed=build.rs");
}
