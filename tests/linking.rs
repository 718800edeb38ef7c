//! How the binary finds libtorch.

use std::process::Command;

use crate::support::*;

const BINARY: &str = env!("CARGO_BIN_EXE_turnwise");

#[test]
fn the_cuda_library_stays_linked() {
    if !std::path::Path::new(concat!(env!("LIBTORCH"), "/lib/libtorch_cuda.so")).exists() {
        return skip("this libtorch has no CUDA library");
    }
    let dynamic = Command::new("readelf").args(["--dynamic", BINARY]).output().unwrap();
    assert_mentions(&String::from_utf8_lossy(&dynamic.stdout), &["[libtorch_cuda.so]"]);
}

#[test]
fn a_copy_of_the_binary_starts_with_no_environment() {
    let project = Project::empty();
    // A file that this process wrote could still be open in another test's child, and would not start.
    assert!(
        Command::new("cp").arg(BINARY).arg(project.path("turnwise")).status().unwrap().success()
    );
    let output =
        Command::new(project.path("turnwise")).arg("--version").env_clear().output().unwrap();
    assert_eq!(
        String::from_utf8_lossy(&output.stdout).trim(),
        concat!("turnwise ", env!("CARGO_PKG_VERSION"))
    );
}
