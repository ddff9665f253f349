//! The type of a tensor's elements.

use crate::{Error, ErrorKind, Result};

/// `DLDataType`: a kind of number, its width, and how many make one element.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(C)]
pub struct DataType {
    /// A `DLDataTypeCode`. Those without a constant here, such as 8-bit floats, pass unchanged.
    pub code: u8,
    /// The width of one lane.
    pub bits: u8,
    /// More than 1 for a vector type.
    pub lanes: u16,
}

macro_rules! scalars {
    ($($name:ident = ($code:literal, $bits:literal) $doc:literal;)*) => {
        impl DataType {$(
            #[doc = $doc]
            pub const $name: Self = Self { code: $code, bits: $bits, lanes: 1 };
        )*}
    };
}

scalars! {
    I8 = (0, 8) "`i8`";
    I16 = (0, 16) "`i16`";
    I32 = (0, 32) "`i32`";
    I64 = (0, 64) "`i64`";
    U8 = (1, 8) "`u8`";
    U16 = (1, 16) "`u16`";
    U32 = (1, 32) "`u32`";
    U64 = (1, 64) "`u64`";
    F16 = (2, 16) "IEEE half precision.";
    F32 = (2, 32) "`f32`";
    F64 = (2, 64) "`f64`";
    BF16 = (4, 16) "bfloat16.";
    C64 = (5, 64) "A complex number of two `f32`.";
    C128 = (5, 128) "A complex number of two `f64`.";
    BOOL = (6, 8) "A byte that is 0 or 1.";
}

impl DataType {
    /// The bytes of one element.
    pub(super) fn size(self) -> Result<usize> {
        let bits = usize::from(self.bits) * usize::from(self.lanes);
        if bits == 0 || !bits.is_multiple_of(8) {
            let message = format!(
                "an element of {self:?} has {bits} bits, and must fill whole bytes; pass the tensor \
                 as bytes, or in lanes that do"
            );
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        Ok(bits / 8)
    }
}
