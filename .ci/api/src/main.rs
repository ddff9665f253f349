//! Prints the public items in a crate's rustdoc JSON, one to a line.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let json = std::env::args().nth(1).ok_or("give the path of a rustdoc JSON file")?;
    // Auto traits stay: losing `Send` breaks users as surely as losing a method.
    let api = public_api::Builder::from_rustdoc_json(json).omit_blanket_impls(true).build()?;
    let is_promised =
        |line: &String| !line.contains("Freeze for") && !line.contains("UnsafeUnpin for");
    api.items().map(ToString::to_string).filter(is_promised).for_each(|line| println!("{line}"));
    Ok(())
}
