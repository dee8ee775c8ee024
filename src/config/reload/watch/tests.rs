//! The poll is out of reach in these tests, so only events can make them pass.

use super::*;
use std::os::unix::fs::symlink;
use tempfile::TempDir;

const PATIENCE: Duration = Duration::from_secs(30);
const NEVER: Duration = Duration::from_secs(3600);

/// Reports what `file` holds at each callback.
struct Reader {
    seen: Receiver<String>,
    watch: Watch,
}

impl Reader {
    fn start(watched: PathBuf, file: PathBuf) -> Self {
        let (sender, seen) = mpsc::channel();
        let read = move || drop(sender.send(fs::read_to_string(&file).unwrap_or_default()));
        let watch = Watch::polling_every(NEVER, vec![watched], read);
        seen.recv_timeout(PATIENCE).expect("a first callback");
        Self { seen, watch }
    }

    #[track_caller]
    fn sees(&self, content: &str) {
        while self.seen.recv_timeout(PATIENCE).expect(content) != content {}
    }
}

fn write(path: PathBuf, content: &str) {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, content).unwrap();
}

fn relink(link: PathBuf, target: &str) {
    let fresh = link.with_file_name("..fresh");
    symlink(target, &fresh).unwrap();
    fs::rename(fresh, link).unwrap();
}

#[test]
fn sees_a_write_in_place_and_a_rename() {
    let root = TempDir::new().unwrap();
    let at = |path| root.path().join(path);
    write(at("d/sub/f"), "0");
    let reader = Reader::start(at("d"), at("d/sub/f"));
    write(at("d/sub/f"), "in place");
    reader.sees("in place");
    write(at("elsewhere"), "renamed");
    fs::rename(at("elsewhere"), at("d/sub/f")).unwrap();
    reader.sees("renamed");
}

#[test]
fn sees_config_map_swaps_of_a_folder_and_of_one_file() {
    for watched in ["d", "d/f"] {
        let root = TempDir::new().unwrap();
        let at = |path: &str| root.path().join(path);
        write(at("d/..0/f"), "0");
        symlink("..0", at("d/..data")).unwrap();
        symlink("..data/f", at("d/f")).unwrap();
        let reader = Reader::start(at(watched), at("d/f"));
        for version in 1..4 {
            write(at(&format!("d/..{version}/f")), &version.to_string());
            relink(at("d/..data"), &format!("..{version}"));
            fs::remove_dir_all(at(&format!("d/..{}", version - 1))).unwrap();
            reader.sees(&version.to_string());
        }
    }
}

#[test]
fn follows_a_folder_that_appears_is_replaced_and_is_made_again() {
    let root = TempDir::new().unwrap();
    let at = |path| root.path().join(path);
    let reader = Reader::start(at("a/b"), at("a/b/c/f"));
    let write_and_see = |content| {
        write(at("a/b/c/f"), content);
        reader.sees(content);
    };
    write_and_see("appeared");

    write(at("new/b/c/f"), "replaced");
    fs::rename(at("a"), at("old")).unwrap();
    fs::rename(at("new"), at("a")).unwrap();
    reader.sees("replaced");
    write_and_see("edited after the replacement");

    fs::remove_dir_all(at("a")).unwrap();
    write_and_see("made again");
    write_and_see("edited after that");

    fs::rename(at("a"), at("away")).unwrap();
    fs::rename(at("away"), at("a")).unwrap();
    write_and_see("moved back");
    write_and_see("edited at last");
}

#[test]
fn follows_links_above_and_out_of_the_folder_and_survives_loops() {
    let root = TempDir::new().unwrap();
    let at = |path| root.path().join(path);
    write(at("one/d/f"), "one");
    write(at("outside/f"), "two");
    fs::create_dir_all(at("two/d")).unwrap();
    symlink("../../outside/f", at("two/d/f")).unwrap();
    symlink("loop", at("two/d/loop")).unwrap();
    symlink(".", at("two/d/here")).unwrap();
    symlink("one", at("current")).unwrap();
    let reader = Reader::start(at("current/d"), at("current/d/f"));
    relink(at("current"), "two");
    reader.sees("two");
    write(at("outside/f"), "three");
    reader.sees("three");
}

#[test]
fn a_steady_stream_of_events_does_not_starve_it() {
    let root = TempDir::new().unwrap();
    let at = |path| root.path().join(path);
    write(at("d/f"), "0");
    let reader = Reader::start(at("d"), at("d/f"));
    write(at("d/f"), "1");
    let started = Instant::now();
    while reader.seen.recv_timeout(QUIET / 20).as_deref() != Ok("1") {
        assert!(started.elapsed() < PATIENCE);
        write(at("d/noise"), "x");
    }
}

#[test]
fn reads_and_neighbours_cause_no_callback_and_a_drop_ends_the_thread() {
    let root = TempDir::new().unwrap();
    let at = |path| root.path().join(path);
    write(at("d/f"), "0");
    let Reader { seen, watch } = Reader::start(at("d"), at("d/f"));
    write(at("neighbour"), "x");
    assert_eq!(
        seen.recv_timeout(LONGEST_BURST * 3),
        Err(RecvTimeoutError::Timeout)
    );
    drop(watch);
    assert_eq!(
        seen.recv_timeout(PATIENCE),
        Err(RecvTimeoutError::Disconnected)
    );
}

#[test]
fn polls_without_any_event() {
    let (sender, calls) = mpsc::channel();
    let _watch = Watch::polling_every(QUIET, Vec::new(), move || sender.send(()).unwrap_or(()));
    for _ in 0..3 {
        calls.recv_timeout(PATIENCE).unwrap();
    }
}
