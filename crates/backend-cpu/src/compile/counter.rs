//! Choosing what the loop over a block's threads counts. `prelude/runtime.h` says why it matters.
//!
//! A wrong choice costs only speed.

/// Names a `Counter` for a kernel, given the tokens of its body.
///
/// The loop counts the index in the grid if the kernel's only use of `threadIdx.x` is in
/// `TYPE i = blockIdx.x * blockDim.x + threadIdx.x;`, in any order.
pub(super) fn choose<'a>(body: impl Iterator<Item = &'a str>) -> &'static str {
    let body: Vec<_> = body.collect();
    let uses =
        |tokens: &[&str]| tokens.windows(3).filter(|x| *x == ["threadIdx", ".", "x"]).count();
    let mut statements = body.split(|token| matches!(*token, ";" | "{" | "}"));
    let Some(statement) = statements.find(|statement| uses(statement) > 0) else { return "Thread" };
    let Some(equals) = statement.iter().position(|token| *token == "=") else { return "Thread" };
    let (declared, value) = statement.split_at(equals);
    let value =
        value[1..].concat().replace(['(', ')'], "").replace("blockDim.x*blockIdx.x", PRODUCT);
    let is_index =
        [format!("{PRODUCT}+threadIdx.x"), format!("threadIdx.x+{PRODUCT}")].contains(&value);
    let has = |word| declared.contains(&word);
    if !is_index || uses(&body) > 1 {
        "Thread"
    } else if (has("int") || has("int32_t")) && !has("unsigned") && !has("long") {
        "Signed"
    } else {
        "Unsigned"
    }
}

const PRODUCT: &str = "blockIdx.x*blockDim.x";

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_counter_has_the_type_of_the_kernels_only_index() {
        let index = "blockIdx . x * blockDim . x + threadIdx . x";
        for (body, counter) in [
            (format!("{{ const int i = {index} ; if ( i < n )"), "Signed"),
            (format!("{{ unsigned int i = {index} ;"), "Unsigned"),
            ("{ size_t i = threadIdx . x + ( blockDim . x * blockIdx . x ) ;".into(), "Unsigned"),
            (format!("{{ size_t i = ( size_t ) {index} ;"), "Thread"),
            (format!("{{ int i = {index} ; tile [ threadIdx . x ] = 0 ;"), "Thread"),
            ("{ f ( threadIdx . x ) ;".into(), "Thread"),
            ("{".into(), "Thread"),
        ] {
            assert_eq!(choose(body.split(' ')), counter, "{body}");
        }
    }
}
