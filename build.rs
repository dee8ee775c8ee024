//! The demo embeds two folders. Cargo would not notice a new file in them without this script.

fn main() {
    for folder in ["policies", "fleets"] {
        println!("cargo:rerun-if-changed={folder}");
    }
}
