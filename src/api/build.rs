//! Compiles the schema with protox, so that a build needs no protoc.

use std::{env, error::Error, fs, path::PathBuf};

use prost::Message;

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo:rerun-if-changed=proto");
    let descriptors = protox::compile(["allocation.proto"], ["proto"])?;
    let out_dir = PathBuf::from(env::var("OUT_DIR")?);
    fs::write(out_dir.join("allocation.bin"), descriptors.encode_to_vec())?;
    let gateway = protox::compile(["allocgate.proto"], ["proto"])?;
    fs::write(out_dir.join("allocgate.bin"), gateway.encode_to_vec())?;
    // Ordered maps give equal messages equal bytes.
    tonic_prost_build::configure()
        .btree_map(".")
        .compile_fds(descriptors)?;
    tonic_prost_build::configure()
        .build_client(false)
        .build_server(false)
        .extern_path(".allocation", "crate::pb")
        .compile_fds(protox::compile(
            ["allocgate.proto", "agent.proto"],
            ["proto"],
        )?)?;
    Ok(())
}
