fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=switchml.proto");
    tonic_prost_build::configure().compile_fds(protox::compile(["switchml.proto"], ["."])?)?;
    Ok(())
}
