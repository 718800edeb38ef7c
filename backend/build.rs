//! Works out how a binary must be linked to libtorch. Cargo passes no link argument on to
//! dependents, so the root's build script reads them from this crate's metadata.

use std::env;
use std::path::PathBuf;

fn main() {
    println!("cargo::rerun-if-env-changed=LIBTORCH");
    let torch = env::var_os("LIBTORCH").expect("LIBTORCH is unset; build with scripts/turnwise");
    let lib = PathBuf::from(torch).join("lib");
    let mut arguments = vec![format!("-Wl,-rpath,{}", lib.display())];
    if lib.join("libtorch_cuda.so").exists() {
        // Nothing names a symbol of this library, so the linker would drop it, and with it every GPU.
        arguments.push("-Wl,--push-state,--no-as-needed,-ltorch_cuda,--pop-state".into());
    }
    println!("cargo::metadata=link_arguments={}", arguments.join("\t"));
}
