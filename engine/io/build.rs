fn main() {
    println!("cargo::rerun-if-changed=src/dpdk/shim.c");
    #[cfg(feature = "dpdk")]
    build_shim();
}

#[cfg(feature = "dpdk")]
fn build_shim() {
    let probe = |link| {
        let mut dpdk = pkg_config::Config::new();
        dpdk.atleast_version("22.11").cargo_metadata(link).probe("libdpdk").unwrap_or_else(|error| {
            panic!("the dpdk feature needs DPDK 22.11 or later: install libdpdk-dev and pkg-config\n{error}")
        })
    };
    let mut shim = cc::Build::new();
    shim.file("src/dpdk/shim.c").includes(probe(false).include_paths).opt_level(3);
    // DPDK's x86 headers assume SSE 4.2.
    shim.flag_if_supported("-msse4.2").flag("-Wno-unused-parameter").compile("swml_dpdk_shim");
    // The libraries must follow the shim on the linker's command line.
    probe(true);
}
