//! Huge pages for large outputs, where page faults would cost more than the kernel.

/// Asks for huge pages behind the aligned part of a fresh allocation. It is advice, which the
/// system may ignore, and never changes what memory holds.
pub fn advise_huge_pages(address: usize, bytes: usize) {
    const HUGE_PAGE: usize = 2 << 20;
    let (start, end) =
        (address.next_multiple_of(HUGE_PAGE), (address + bytes) / HUGE_PAGE * HUGE_PAGE);
    #[cfg(target_os = "linux")]
    if start < end {
        // SAFETY: `MADV_HUGEPAGE` neither reads nor changes memory, and fails on an unmapped range.
        unsafe { libc::madvise(start as *mut libc::c_void, end - start, libc::MADV_HUGEPAGE) };
    }
    #[cfg(not(target_os = "linux"))]
    let _ = (start, end);
}
