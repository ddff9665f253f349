//! Reads what we need to know of the kernels from their object file, without running anything.

use std::collections::{HashMap, HashSet};

use object::{
    File, Object, ObjectSection, ObjectSymbol, RelocationTarget, SectionIndex, SectionKind, Symbol,
};

use super::{ENTRY_PREFIX, SIGNATURE_PREFIX};
use crate::image::{MAX_THREADS, Signature};

/// The sections through which a library runs code when it is loaded or unloaded.
const AUTOMATIC: [&str; 5] = [".init", ".fini", ".preinit_array", ".ctors", ".dtors"];

/// The error is a line in the style of the compiler's log.
pub(super) fn signatures(object: &[u8], kernels: &[String]) -> Result<Vec<Signature>, String> {
    let file = File::parse(object)
        .map_err(|error| format!("error: the compiler's output is not an ELF object: {error}"))?;
    let is_automatic = |name: &str| AUTOMATIC.iter().any(|prefix| name.starts_with(prefix));
    if file.sections().any(|section| section.name().is_ok_and(is_automatic)) {
        return Err("error: a global variable has a dynamic initialiser or a destructor, or a \
                    function is marked to run by itself; as on a GPU, only kernels run, so \
                    initialise globals with constants"
            .into());
    }
    let symbols: HashMap<_, _> = file.symbols().filter_map(|s| Some((s.name().ok()?, s))).collect();
    let signature = |name: &String| {
        let symbol = |prefix| symbols.get(format!("{prefix}{name}").as_str());
        let words = words(&file, symbol(SIGNATURE_PREFIX)?)?;
        let (&bound, sizes) = words.split_first()?;
        Some(Signature {
            name: name.clone(),
            threads_per_block: if bound == 0 { MAX_THREADS } else { bound.min(MAX_THREADS) },
            static_shared_bytes: shared_bytes(&file, symbol(ENTRY_PREFIX)?.section_index()?)?,
            parameters: sizes.iter().map(|&size| size as usize).collect(),
        })
    };
    let missing = |name| format!("error: the compiler's output does not describe `{name}`");
    kernels.iter().map(|name| signature(name).ok_or_else(|| missing(name))).collect()
}

fn words(file: &File<'_>, symbol: &Symbol<'_, '_>) -> Option<Vec<u32>> {
    let section = file.section_by_index(symbol.section_index()?).ok()?;
    let bytes = section.data_range(symbol.address(), symbol.size()).ok()??;
    Some(bytes.as_chunks().0.iter().copied().map(u32::from_ne_bytes).collect())
}

/// Adds up the thread-local variables that an entry can reach. Each has a section to itself.
fn shared_bytes(file: &File<'_>, entry: SectionIndex) -> Option<usize> {
    let (mut seen, mut pending, mut bytes) = (HashSet::from([entry]), vec![entry], 0usize);
    while let Some(index) = pending.pop() {
        let section = file.section_by_index(index).ok()?;
        // Ours, and the compiler's own flags for first use, are not the kernel's.
        let is_other =
            |name: &str| ["__sf", "._ZGV", "__tls_guard"].iter().any(|s| name.contains(s));
        if matches!(section.kind(), SectionKind::Tls | SectionKind::UninitializedTls)
            && !section.name().is_ok_and(is_other)
        {
            bytes = bytes.saturating_add(usize::try_from(section.size()).ok()?);
        }
        for (_, relocation) in section.relocations() {
            if let RelocationTarget::Symbol(symbol) = relocation.target()
                && let Some(target) = file.symbol_by_index(symbol).ok()?.section_index()
                && seen.insert(target)
            {
                pending.push(target);
            }
        }
    }
    Some(bytes)
}
