//! `devices` and `check`.

use serde_json::Value;

use crate::{Folder, assert_has};

#[test]
fn every_back_end_has_a_device_or_a_reason() {
    let folder = Folder::new();
    let text = folder.succeed(&["devices"]);
    let json: Value = serde_json::from_str(&folder.succeed(&["devices", "--json"])).unwrap();
    for backend in ["cuda", "hip", "cpu"] {
        let find =
            |list: &str| json[list].as_array().unwrap().iter().find(|x| x["backend"] == backend);
        match (find("devices"), find("unavailable")) {
            (Some(device), None) => assert_has(&text, &[device["device"].as_str().unwrap()]),
            (None, Some(missing)) => {
                assert_has(&text, &[missing["reason"].as_str().unwrap().lines().next().unwrap()]);
            }
            both => panic!("{backend}: {both:?}"),
        }
    }
    assert_has(&text, &["cpu:0"]);
}

#[test]
fn check_runs_the_chosen_tests() {
    let folder = Folder::new();
    let names = folder.succeed(&["check", "--list", "streams::"]);
    let text = folder.succeed(&["check", "--device", "cpu", "streams::"]);
    assert_has(&text, &["Checking cpu:0", " 0 failed"]);
    assert_has(&text, &names.lines().collect::<Vec<_>>());
}

#[cfg(target_os = "linux")]
#[test]
fn check_fails_when_a_test_does() {
    let folder = Folder::new();
    let name = folder.succeed(&["check", "--list", "algorithms::"]);
    let mut command = folder.command(&["check", "--device", "cpu", name.lines().next().unwrap()]);
    let output = command.env("CXX", folder.path("no-compiler")).output().unwrap();
    assert!(!output.status.success());
    assert_has(&String::from_utf8_lossy(&output.stdout), &["1 failed", "no-compiler"]);
}

#[test]
fn check_does_not_pass_without_a_device_or_a_test() {
    let folder = Folder::new();
    folder.fail(&["check", "--device", "cpu:7"], "there is no cpu:7");
    folder.fail(&["check", "nothing of the kind"], "no test's name contains");
}
