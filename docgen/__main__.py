from docgen.pages import ROOT, pages, refresh

for path in pages():
    if (new := refresh(old := path.read_text(encoding="utf-8"))) != old:
        path.write_text(new, encoding="utf-8")
        print(f"Wrote {path.relative_to(ROOT)}")
